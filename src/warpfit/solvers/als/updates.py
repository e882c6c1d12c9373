"""How a sweep solves for one mode."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from warpfit.constraints import L1, Constraint, Unimodal
from warpfit.ops import als_update, column_step, nnls
from warpfit.ops.als_update.models import Models
from warpfit.ops.column_step.rule import NO_CONSTRAINT, SMOOTH, SPARSE, UNIMODAL, Rule
from warpfit.ops.row_step.config import spec_for


class Equations(NamedTuple):
    """What the data says of one mode, given the others."""

    mode: int
    product: Tensor  # the MTTKRP
    row_grams: Tensor | None  # where cells are missing. See `Missing.row_grams`


class Update(Protocol):
    nonnegative: bool
    needs_row_grams: bool = True

    @property
    def rule(self) -> Rule:
        return Rule(NO_CONSTRAINT, 0.0, self.nonnegative)

    @property
    def keeps_signs(self) -> bool:
        """Whether the factor must start positive, and may not be flipped."""
        return self.nonnegative or self.rule.kind == UNIMODAL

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
        return spec_for(rank, device) is not None if masked else als_update.has_kernels(device)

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


class BesidePenalty(Update):
    """Least squares, with the ridge for each component that another mode's penalty amounts to."""

    nonnegative = False

    def __call__(self, models: Models, equations: Equations, gain: Tensor) -> None:
        mode, product, row_grams = equations
        als_update.by_rows(models, mode, product, gain, row_grams, nonnegative=False)

    def capturable(self, rank: int, masked: bool, device: torch.device) -> bool:
        return spec_for(rank, device) is not None


class Constrained(Update):
    def __init__(self, rule: Rule) -> None:
        self._rule, self.nonnegative = rule, rule.bounded

    @property
    def rule(self) -> Rule:
        return self._rule

    def __call__(self, models: Models, equations: Equations, gain: Tensor) -> None:
        mode, product, row_grams = equations
        column_step.column_step(models, mode, product, gain, row_grams, self.rule)

    def capturable(self, rank: int, masked: bool, device: torch.device) -> bool:
        return column_step.spec_for(rank, device) is not None

    def workspace(
        self, count: int, rank: int, size: int, masked: bool, device: torch.device
    ) -> int:
        own = column_step.workspace(self.rule, count, rank, size, device)
        return super().workspace(count, rank, size, masked, device) + own


def rule_for(constraint: Constraint | None, bounded: bool, share: float) -> Rule:
    """With only a `share` of the cells observed, a penalty shrinks as the squared error does."""
    if isinstance(constraint, Unimodal):
        return Rule(UNIMODAL, 0.0, bounded)
    if constraint is None or not constraint.strength:
        return Rule(NO_CONSTRAINT, 0.0, bounded)
    kind = SPARSE if isinstance(constraint, L1) else SMOOTH
    return Rule(kind, constraint.strength * share, bounded)


def updates_for(
    order: int,
    nonnegative: Collection[int] = (),
    constraints: Mapping[int, Constraint] | None = None,
    share: float = 1,
) -> list[Update]:
    rules = [rule_for((constraints or {}).get(m), m in nonnegative, share) for m in range(order)]
    free = BesidePenalty if any(rule.strength for rule in rules) else LeastSquares
    return [
        Constrained(rule) if rule.kind else Nonnegative() if rule.bounded else free()
        for rule in rules
    ]
