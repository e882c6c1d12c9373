"""A training step as data: products, each with the work that is fused into it.

Every matrix is a view of `padded` storage, and has a row for each sample of the batch or is a
layer's weights. Kernels read whole groups of four cells, so what follows a row of `left` must be
zero. A bias is one more weight, of an input that is always 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers.sparse import Inputs, Loadable, SparseBatch
from warpfit.ops.tiling import ceil_div

# In the order of the enumerations in training.cuh and pass.cuh.
ACTIVATIONS = ("identity", "logistic", "tanh", "relu", "exp", "softmax")
NOISES = ("none", "drop", "gaussian", "bernoulli")
MOMENTS = {"sgd": 1, "nesterov": 1, "adam": 2, "adaptive": 3, "sum": 1}  # for each rule


def pitch_for(length: int) -> int:
    """Rows are whole SIMD vectors, and long ones start on a cache line."""
    multiple = 32 if length > 32 else 8
    return ceil_div(length, multiple) * multiple


def padded(*shape: int, like: Inputs) -> Tensor:
    """Zeros, with more zeros after each row."""
    *leading, length = shape
    storage = torch.zeros(*leading, pitch_for(length), dtype=like.dtype, device=like.device)
    return storage[..., :length]


class Noise(NamedTuple):
    """A function of the step's key, the `stream` and the cell, so it need not be stored.

    "drop" zeroes a share `level` of the cells and multiplies the rest by `gain`. "gaussian" adds
    `level` standard deviations. "bernoulli" takes a cell as the chance of a 1.
    """

    kind: str = "none"
    stream: int = 0
    level: float = 0.0
    gain: float = 1.0


CLEAN = Noise()


class OptimiserSettings(NamedTuple):
    """How a gradient moves a weight. "sum" moves nothing, and adds up `rate` times the gradient."""

    kind: str
    momentum: float = 0.0
    beta_2: float = 0.0
    epsilon: float = 0.0


@dataclass(frozen=True, eq=False)
class Load:
    """Copy the batch's rows of `source`, or those of the next batch if `ahead`.

    With `labels`, the one column of `source` says which cell of a row is 1.
    """

    source: Loadable
    out: Tensor
    noise: Noise = CLEAN
    ahead: bool = False
    labels: bool = False


@dataclass(frozen=True, eq=False)
class Product:
    """`left @ right`, and what becomes of `out`. Either factor may be a transposed view.

    For a sparse `left`, the rows of `right` and of `out` are contiguous.
    """

    left: Tensor | SparseBatch
    right: Tensor
    out: Tensor


@dataclass(frozen=True, eq=False)
class Activate(Product):
    """`weighted` gets the units before the noise, and a 1, times `sign` and the sample's share."""

    activation: str
    noise: Noise = CLEAN
    weighted: Tensor | None = None
    sign: float = 1.0


@dataclass(frozen=True, eq=False)
class Compare(Product):
    """The gradient of the loss that goes with `activation`. Only the loss is times `scale`."""

    activation: str
    targets: Tensor
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Differentiate(Product):
    """Carry a gradient back through the `activation` and dropout that gave `units`."""

    activation: str
    noise: Noise
    units: Tensor


@dataclass(frozen=True, eq=False)
class Update(Product):
    """The product is the gradient of the weights `out`. `moments` has a leading axis.

    The first `penalised` rows decay, but for the biases in their last column. For a sparse `left`
    the weights are transposed, so the biases are a row, and every column decays.
    """

    rule: OptimiserSettings
    moments: Tensor
    penalised: int

    @property
    def decaying(self) -> tuple[slice, slice]:
        return slice(self.penalised), slice(-1 if isinstance(self.left, Tensor) else None)


Pass = Load | Activate | Compare | Differentiate | Update
# The passes of one phase run side by side, so none may write what another uses.
Phases = list[list[Pass]]


def is_sparse(work: Pass) -> bool:
    return not isinstance(work.source if isinstance(work, Load) else work.left, Tensor)


class Schedule(NamedTuple):
    """What differs from step to step. A short batch is filled with rows of no share."""

    rows: np.ndarray  # (steps, batch): which samples
    shares: np.ndarray  # (steps, batch): their weights in the step's loss
    rates: np.ndarray
    decays: np.ndarray  # the loss has half of this times each weight's square
    counts: np.ndarray  # the step's weight in the loss that is reported
    keys: np.ndarray  # of the noise, below 2³²

    def part(self, steps: slice) -> "Schedule":
        return Schedule(*(field[steps] for field in self))
