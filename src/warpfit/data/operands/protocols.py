"""What a solver may ask of its data, however that is stored."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from warpfit.data.inputs.shards import UNSHARDED, Shards
from warpfit.data.operands.work import sweep_work
from warpfit.ops.divergence import Divergence
from warpfit.ops.multilinear import Matrices
from warpfit.runtime import memory


class Operand(Protocol):
    """Data to be modelled. Every method is a sum over cells, so operands can wrap each other.

    Missing cells are left out of the sums. Matrices are `(columns, size)`, on `device`, of type
    `dtype`, with rows of length at most 1.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    exponent: int = 0  # the operand holds the user's data divided by 2**exponent
    # Its least value and its largest magnitude, or bounds on them.
    extremes: tuple[float, float] = (-math.inf, math.inf)
    budget: int | None = None
    allocated: int = 0  # the bytes that it took from the budget
    noise: float  # the relative rounding error of its products
    capturable: bool  # whether a CUDA graph can record `mttkrps`
    shards: Shards = UNSHARDED

    @property
    def local(self) -> "Operand":
        """The same, but a result for the sharded mode has only this process's slices."""
        return self

    def sweep_work(self, rank: int) -> int:
        return sweep_work(self.shape, None, rank)

    def require(self, needed: int, remedy: str) -> None:
        """Raise MemoryError unless a solver can have so many bytes."""
        memory.require(needed, self.device, remedy, self.budget, self.allocated)

    def make_room(self, needed: int) -> bool:
        """Whether so many bytes can be had. What is kept only for speed gives way to them."""
        spare = None if self.budget is None else self.budget - self.allocated
        return memory.room(self.device, needed, spare) >= needed

    @property
    def squared_norm(self) -> float: ...

    @property
    def missing(self) -> "Missing | None": ...

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        """Yield the MTTKRP `(models, rank, size)` of each mode in `schedule`.

        Factors are `(models, rank, size)`. Between two yields the solver may change, in place,
        the factor of the mode just served. Knowing the schedule lets the operand share work.
        """

    def workspace(self, columns: int, schedule: Sequence[int]) -> int:
        """The bytes that `mttkrps` needs when models × rank is `columns`."""

    def row_grams(
        self, factors: Sequence[Tensor], schedule: Sequence[int], grams: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Where cells are missing, yield each mode's normal matrices, as `mttkrps` does products.

        They are `(models, size, rank, rank)` in float64, with a size of 1 if the slices share one.
        A solver that keeps the factors' `grams (modes, models, rank, rank)` may pass them.

        Entry (r, s) is an MTTKRP of the observed cells, on the products of components r and s.
        """
        assert self.missing is not None
        rank = factors[0].shape[1]
        first, second = torch.triu_indices(rank, rank, device=self.device)
        pair_of = torch.empty(rank, rank, dtype=torch.long, device=self.device)
        pair_of[first, second] = pair_of[second, first] = torch.arange(
            len(first), device=self.device
        )
        pairs = [factor[:, first] * factor[:, second] for factor in factors]
        for mode, sums in zip(schedule, self.missing.counted(pairs, schedule), strict=True):
            yield sums.mT.double().index_select(2, pair_of.flatten()).unflatten(2, (rank, rank))
            torch.mul(factors[mode][:, first], factors[mode][:, second], out=pairs[mode])

    def row_grams_workspace(self, models: int, rank: int, schedule: Sequence[int]) -> int:
        pairs = models * rank * (rank + 1) // 2
        return self.workspace(pairs, schedule) + 16 * pairs * sum(self.shape)

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        """The data multiplied along each mode that has a matrix. Do not write to it."""

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        """Yield the chain without each mode in `schedule`, whose matrix may then be replaced."""

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        """The bytes that `ttm_chains` needs, beside what it yields."""

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        """The mode's Gram matrix G in float64, or `basis @ G` without forming G."""

    def gram_workspace(self, mode: int, rows: int) -> int:
        """The bytes that `gram` needs for a basis of so many rows, beside its result."""

    def truncated(self, mode: int, basis: Tensor) -> "Operand":
        """The data multiplied along a mode, if that is cheaper to work on; else the data itself."""

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        """‖data − model‖² for one CP model, from the cells themselves."""

    def squared_residuals(self, models: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[float]:
        return [self.squared_residual(*model) for model in models]

    def tucker_residual(self, core: Tensor, factors: Matrices) -> float:
        """The same for a Tucker model in float64."""

    # For NMF of a matrix. These factors are `(models, rank, size)`, contiguous, and of any length.

    def gradient_parts(
        self, factors: Sequence[Tensor], mode: int, loss: Divergence
    ) -> tuple[Tensor, Tensor]:
        """The numerator and denominator of a factor's multiplicative update."""

    def divergence(self, factors: Sequence[Tensor], loss: Divergence) -> Tensor:
        """Each model's, in float64."""


class Missing(Protocol):
    """What solvers need to know of an operand's missing cells."""

    @property
    def observed_share(self) -> float: ...

    @property
    def seen(self) -> list[Tensor]:
        """For each mode, whether each slice has an observed cell."""

    def counted(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        """As `Operand.mttkrps`, for the tensor that is 1 where a cell is observed."""

    def slice_squares(self, mode: int) -> Tensor:
        """The squared norm of each slice's observed cells, in float64."""

    def filled(self, core: Tensor, factors: Matrices) -> Operand:
        """The data with a float64 Tucker model in its missing cells, good until the next call."""


class Counting(Missing):
    """For an operand that is its own `Missing`, and learns of it from `counted`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def _counts(self) -> list[Tensor]:
        ones = [torch.ones(1, 1, size, dtype=self.dtype, device=self.device) for size in self.shape]
        return [count.flatten() for count in self.counted(ones, range(len(ones)))]

    @cached_property
    def observed_share(self) -> float:
        return float(self._counts[0].double().sum()) / math.prod(self.shape)

    @cached_property
    def seen(self) -> list[Tensor]:
        return [count > 0 for count in self._counts]


def times_power_of_two(values: Tensor, exponent: int) -> Tensor:
    """Scale `values` in place and exactly, in two steps since the power may be out of range."""
    half = exponent // 2
    return values.mul_(2.0**half).mul_(2.0 ** (exponent - half))
