from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    modes: Sequence[int]  # those that are updated, in order
    max_iter: int
    tol: float
    ridge: float
    nonnegative: Collection[int] = ()
    watched: bool = False  # whether the error must be right at every check, even with tol=0
