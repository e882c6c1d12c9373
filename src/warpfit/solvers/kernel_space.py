"""A kernel function against fixed centres, as an SVM and an RBF network have."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.frame import Frame
from warpfit.ops.distances import combine
from warpfit.ops.distances.points import OF_DISTANCE, Function, Points
from warpfit.ops.sparse_rows import Rows
from warpfit.runtime.precision import Precision

# Float64 takes over from float32 where a term of a sum could be out by this many times eps.
_MOST_ROUNDINGS = 1000


class Kernel(NamedTuple):
    """A `Function`'s parameters in the data's own units. "linear" is x·y of the centred data."""

    kind: str
    gamma: float | np.ndarray = 1.0
    coef0: float = 0.0
    degree: float = 1.0


class KernelSpace:
    """A kernel against fixed centres. `weight` is the most that its values are multiplied by.

    It takes sparse rows if the centres are sparse, or the samples that they are `like`.
    """

    def __init__(
        self,
        centres: Rows,
        kernel: Kernel,
        precision: Precision,
        weight: float,
        like: Rows | None = None,
    ) -> None:
        self._precision, shift = precision, kernel.kind in (*OF_DISTANCE, "linear")
        self.frame = Frame.around(centres, shift=shift, like=like)
        self.centres = self.points(centres)
        with np.errstate(over="ignore"):
            gamma = torch.from_numpy(
                np.full(len(centres), kernel.gamma, float) / self.frame.scale**2
            )
        gamma = gamma.to(centres.device)
        if self.centres.norms.dtype == torch.float32 and precision == "highest":
            roundings = (gamma * self.centres.norms).max().clamp(min=1)
            if kernel.kind == "poly":
                roundings = (roundings + abs(kernel.coef0)) ** kernel.degree
            if roundings * max(weight, 1) > _MOST_ROUNDINGS or gamma.max() > 1e30:
                del self.centres
                self.frame = Frame(self.frame.origin.double(), self.frame.scale)
                self.centres = self.points(centres)
        self.function = Function(
            "poly" if kernel.kind == "linear" else kernel.kind,  # type: ignore[arg-type]
            gamma.to(self.centres.norms),
            self.centres.norms.new_tensor([kernel.coef0, kernel.degree]),
        )

    def points(self, x: Rows) -> Points:
        return self.frame.points(x, self._precision)

    def combine(self, x: Points, weights: Tensor, part: slice | None = None) -> Tensor:
        """The kernel's values times `weights (centres, outputs)`, over a `part` of the centres."""
        if len(weights := weights.to(x.norms).contiguous()) == 0:
            return weights.new_zeros(len(x), weights.shape[1])
        if part is None:
            return combine(x, self.centres, self.function, weights)
        return combine(x, self.centres[part], self.function[part], weights)
