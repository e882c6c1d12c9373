from collections.abc import Sequence
from dataclasses import dataclass, replace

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
