from collections.abc import Sequence
from dataclasses import dataclass

from warpfit.solvers.als.updates import Update


@dataclass(frozen=True)
class Settings:
    modes: Sequence[int]  # those that are updated, in order
    max_iter: int
    tol: float
    ridge: float
    updates: Sequence[Update]  # for each mode, also a fixed one
    has_callback: bool = False  # then the error must be right at every check, even with tol=0

    @property
    def nonnegative(self) -> tuple[int, ...]:
        return tuple(mode for mode, update in enumerate(self.updates) if update.nonnegative)
