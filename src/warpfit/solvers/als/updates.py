"""How a sweep solves for one mode. A constraint is one more class of this kind."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from warpfit.ops import als_update, nnls
from warpfit.ops.als_update.models import Models
from warpfit.ops.row_step.config import spec_for


class Equations(NamedTuple):
    """What the data says of one mode, given the others."""

    mode: int
    product: Tensor  # the MTTKRP
    row_grams: Tensor | None  # where cells are missing. See `Missing.row_grams`


class Update(Protocol):
    nonnegative: bool  # whether the factor must start so, and keep its signs
    needs_row_grams: bool = True

    def __call__(self, models: Models, equations: Equations, gain: Tensor) -> None:
        """Change the mode's factor, its Gram matrices and the weights in place. Write `gain`."""

    def capturable(self, rank: int, masked: bool, device: torch.device) -> bool:
        """Whether a CUDA graph can record it."""

    def workspace(
        self, count: int, rank: int, size: int, masked: bool, device: torch.device
    ) -> int:
        """An upper estimate of the bytes that it allocates for `count` models."""
        return als_update.workspace_by_rows(count, rank, size, masked, device)


class LeastSquares(Update):
    nonnegative = False

    def __call__(self, models: Models, equations: Equations, gain: Tensor) -> None:
        mode, product, row_grams = equations
        if row_grams is None:
            als_update.als_update(models, mode, product, gain)
        else:
            als_update.by_rows(models, mode, product, gain, row_grams, nonnegative=False)

    def capturable(self, rank: int, masked: bool, device: torch.device) -> bool:
        return spec_for(rank, device) is not None if masked else als_update.is_fused(rank, device)

    def workspace(
        self, count: int, rank: int, size: int, masked: bool, device: torch.device
    ) -> int:
        if masked:
            return super().workspace(count, rank, size, masked, device)
        return als_update.workspace(count, rank, size, device)


class Nonnegative(Update):
    nonnegative = True

    def __call__(self, models: Models, equations: Equations, gain: Tensor) -> None:
        mode, product, row_grams = equations
        als_update.by_rows(models, mode, product, gain, row_grams, nonnegative=True)

    def capturable(self, rank: int, masked: bool, device: torch.device) -> bool:
        return rank <= nnls.LARGEST_RANK


def updates_for(order: int, nonnegative: Collection[int] = ()) -> list[Update]:
    return [Nonnegative() if mode in nonnegative else LeastSquares() for mode in range(order)]
