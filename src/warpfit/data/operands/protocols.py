"""What a solver may ask of its data, however that is stored. Each asks only for what it uses.

Every product is a sum over cells, so operands can wrap each other. Missing cells are left out of
the sums. Matrices are `(columns, size)`, on the operand's device and of its type, with rows of
length at most 1.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from warpfit.data.inputs.shards import UNSHARDED, Shards
from warpfit.ops.divergence import Divergence
from warpfit.ops.multilinear import Matrices
from warpfit.runtime.memory import Budget
from warpfit.runtime.precision import Precision


class Operand(Protocol):
    """The facts about the data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    nnz: int | None = None  # the stored entries, if it is sparse
    exponent: int = 0  # the operand holds the user's data divided by 2**exponent
    # Its least value and its largest magnitude, or bounds on them.
    extremes: tuple[float, float] = (-math.inf, math.inf)
    noise: float  # the relative rounding error of its products
    leeway: float = 0  # how far its cells, in all, may lie from those of another way to hold them
    capturable: bool  # whether a CUDA graph can record them
    slowdown: float = 1  # of reading a cell, against the device's own memory
    shards: Shards = UNSHARDED
    budget: Budget  # the memory that the data leaves for a solver

    @property
    def squared_norm(self) -> float: ...

    @property
    def missing(self) -> "Missing | None":
        return None

    @property
    def local(self) -> Self:
        """The same, but a result for the sharded mode has only this process's slices."""
        return self

    @property
    def replicated(self) -> Self:
        """The same for a solver that knows of no shards, and keeps whole factors everywhere."""
        return self


class MttkrpOperand(Operand, Protocol):
    """For least squares on CP models."""

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        """Yield the MTTKRP `(models, rank, size)` of each mode in `schedule`.

        Factors are `(models, rank, size)`. Between two yields the solver may change, in place,
        the factor of the mode just served. Knowing the schedule lets the operand share work.
        """

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        """The bytes that `mttkrps` needs when models × rank is `columns`."""

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        """‖data − model‖² for one CP model, from the cells themselves.

        It is computed in the type of `weights`: float64, or for dense float32 data also float32.
        """

    def squared_residuals(self, models: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[float]:
        return [self.squared_residual(*model) for model in models]


class SvdOperand(Operand, Protocol):
    """For starts from the singular vectors of the unfoldings."""

    original: "SvdOperand | None" = None  # the float64 data, if this is a rough copy of it

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        """The data multiplied along each mode that has a matrix. Do not write to it."""

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        """The mode's Gram matrix G in float64, or `basis @ G` without forming G."""

    def gram_workspace(self, mode: int, rows: int) -> int:
        """The bytes that `gram` needs for a basis of so many rows, beside its result."""


class TtmOperand(SvdOperand, Protocol):
    """For Tucker models."""

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        """Yield the chain without each mode in `schedule`, whose matrix may then be replaced."""

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        """The bytes that `ttm_chains` needs, beside what it yields."""

    def truncated(self, mode: int, basis: Tensor) -> "TtmOperand":
        """The data multiplied along a mode, if that is cheaper to work on; else the data itself."""

    def tucker_residual(self, core: Tensor, factors: Matrices) -> float:
        """‖data − model‖² for a Tucker model, whose type is as in `squared_residual`."""


class CPOperand(MttkrpOperand, SvdOperand, Protocol):
    """For ALS and its SVD start."""


class NmfOperand(CPOperand, Protocol):
    """Its factors are `(models, rank, size)`, contiguous, and of any length.

    Sparse data of more than two modes takes only a β of 1.
    """

    def gradient_parts(
        self, factors: Sequence[Tensor], mode: int, loss: Divergence
    ) -> tuple[Tensor, Tensor]:
        """The numerator and denominator of a factor's multiplicative update."""

    def divergence(self, factors: Sequence[Tensor], loss: Divergence) -> Tensor:
        """Each model's, in float64."""


class CountOperand(NmfOperand, Protocol):
    """For CP under the Poisson loss, which is the divergence with a β of 1."""

    def divergence_workspace(self, columns: int) -> int:
        """The bytes that `gradient_parts` and `divergence` need."""

    def slice_divergences(self, factors: Sequence[Tensor], mode: int, loss: Divergence) -> Tensor:
        """`(models, size)`, in float64."""


class FullOperand(CountOperand, TtmOperand, Protocol):
    """What every kind of storage offers."""

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        """`(3, size)`: each slice's squared residual, squared norm and number of observed cells.

        `scales` are a CP model's weights or a Tucker model's core, as in `squared_residual`.
        """


class Held(FullOperand, Protocol):
    """It can be one part of a larger operand."""

    precision: Precision

    def cross(self, mode: int, other: Tensor) -> Tensor:
        """The unfolding of the dense `other` times the transpose of the data's, in float64."""


class Missing(Protocol):
    """What solvers need to know of an operand's missing cells."""

    @property
    def observed_share(self) -> float: ...

    @property
    def seen(self) -> list[Tensor]:
        """For each mode, whether each slice has an observed cell."""

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        """As `mttkrps`, for the tensor that is 1 where a cell is observed."""

    def row_grams(
        self, factors: Sequence[Tensor], schedule: Sequence[int], grams: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yield the normal matrices of each mode's slices, as `mttkrps` yields products.

        They are `(models, size, rank, rank)` in float64, with a size of 1 if the slices share one.
        A solver that keeps the factors' `grams (modes, models, rank, rank)` may pass them.
        """

    def row_grams_workspace(self, models: int, rank: int, schedule: Sequence[int]) -> int: ...

    def slice_squares(self, mode: int) -> Tensor:
        """The squared norm of each slice's observed cells, in float64."""

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        """The data with a Tucker model in its missing cells, good until the next call."""

    def residual_chain(self, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """The observed cells less a CP model, multiplied along each mode by the model's factor."""
