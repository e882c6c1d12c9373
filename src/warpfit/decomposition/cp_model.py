"""The result of `cp`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from warpfit.data.arrays import as_array, like, to_tensor
from warpfit.data.labels import Labels, Names
from warpfit.kernels.inputs import common_device, common_dtype
from warpfit.ops.reconstruct import reconstruct
from warpfit.runtime.memory import require, working_on


@dataclass(eq=False, repr=False, kw_only=True)
class CPModel:
    """A sum of weighted outer products. It unpacks as TensorLy's: `weights, factors = model`.

    Attributes:
        weights: `(rank,)`, largest first.
        factors: a matrix `(size, rank)` for each mode, with columns of length 1.
        rel_error: ‖x − model‖ / ‖x‖.
        history: `rel_error` after each sweep, as a NumPy array.
        n_iter: the number of sweeps.
        converged: whether the stopping test was met.
        mode_names, labels: for each mode, its name and labels from xarray or pandas, or None.
    """

    weights: Any
    factors: list[Any]
    rel_error: float
    history: np.ndarray
    n_iter: int
    converged: bool
    mode_names: Names
    labels: Labels

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(factor) for factor in self.factors)

    def to_dense(self) -> Any:
        """The tensor that the model stands for, the kind of array that the factors are."""
        arrays = [as_array(part, "the model") for part in (self.weights, *self.factors)]
        dtype, device = common_dtype(arrays), common_device(arrays)
        require(math.prod(self.shape) * dtype.itemsize, device, "Work with the factors instead")
        with working_on(device):
            weights, first, *others = (to_tensor(array, dtype, device) for array in arrays)
            dense = reconstruct([factor.T for factor in (first * weights, *others)])
        return like(dense, self.weights)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weights, self.factors))

    def __getitem__(self, index: int) -> Any:
        return (self.weights, self.factors)[index]

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        return (
            f"CPModel(shape={self.shape}, rank={self.rank}, rel_error={self.rel_error:.6g}, "
            f"n_iter={self.n_iter}, converged={self.converged})"
        )
