"""What a solver may ask of its data, however that is stored."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Operand(Protocol):
    """Data to be modelled. Every method is a sum over cells, so operands can wrap each other.

    Matrices are `(columns, size)`, on `device`, of type `dtype`, with rows of length at most 1.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    squared_norm: float
    exponent: int  # the operand holds the user's data divided by 2**exponent
    allocated: int  # the bytes that it took from the budget
    noise: float  # the relative rounding error of its products
    capturable: bool  # whether a CUDA graph can record `mttkrps`

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        """Yield the MTTKRP `(models, rank, size)` of each mode in `schedule`.

        Factors are `(models, rank, size)`. Between two yields the solver may change, in place,
        the factor of the mode just served. Knowing the schedule lets the operand share work.
        """

    def workspace(self, columns: int, schedule: Sequence[int]) -> int:
        """The bytes that `mttkrps` needs when models × rank is `columns`."""

    def ttm_chain(self, matrices: Sequence[Tensor | None]) -> Tensor:
        """The data multiplied along each mode that has a matrix."""

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        """The mode's Gram matrix G in float64, or `basis @ G` without forming G."""

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        """‖data − model‖² for one CP model, from the cells themselves."""


def times_power_of_two(values: Tensor, exponent: int) -> Tensor:
    """Scale `values` in place and exactly, in two steps since the power may be out of range."""
    half = exponent // 2
    return values.mul_(2.0**half).mul_(2.0 ** (exponent - half))
