from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warpfit.ops.column_step.rule import SMOOTH, UNIMODAL
from warpfit.solvers.als.updates import Update
from warpfit.solvers.mixed_precision import rough_limits


@dataclass(frozen=True)
class Settings:
    modes: Sequence[int]  # those that are updated, in order
    max_iter: int
    tol: float
    ridge: float
    updates: Sequence[Update]  # for each mode, also a fixed one
    has_callback: bool = False  # then the error must be right at every check, even with tol=0

    @property
    def rough(self) -> "Settings":
        """For the fit of a rough copy."""
        max_iter, tol = rough_limits(self.max_iter, self.tol)
        return replace(self, max_iter=max_iter, tol=tol)

    @property
    def nonnegative(self) -> tuple[int, ...]:
        return tuple(mode for mode, update in enumerate(self.updates) if update.nonnegative)

    @property
    def is_constrained(self) -> bool:
        return any(update.rule.kind for update in self.updates)

    @property
    def unimodal(self) -> list[int]:
        return [m for m, update in enumerate(self.updates) if update.rule.kind == UNIMODAL]

    @property
    def interpolated(self) -> list[int]:
        """The modes in which a slice with no observed cell takes loadings from its neighbours."""
        return [m for m, each in enumerate(self.updates) if each.rule.kind in (UNIMODAL, SMOOTH)]

    def penalties(self, factors: Sequence[Tensor]) -> Tensor | None:
        """As `Models` has them."""
        rules = [update.rule for update in self.updates]
        if not any(rule.strength for rule in rules):
            return None
        return torch.stack([r.penalties(f) for r, f in zip(rules, factors, strict=True)])
