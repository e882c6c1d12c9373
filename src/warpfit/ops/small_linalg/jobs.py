"""What each job takes and gives."""

from typing import Literal

import torch

Job = Literal["solve", "solve_positive", "inv", "cholesky", "det", "slogdet", "eigh", "svd"]
Shape = tuple[int, ...]

BY_ROTATIONS = ("eigh", "svd")  # the others are by elimination
POSITIVE = ("solve_positive", "cholesky")
DETERMINANTS = ("det", "slogdet")
MOST_SWEEPS = 40  # of Jacobi's method, which needs about ten


def results_of(
    job: Job, a: Shape, b: Shape | None, dtype: torch.dtype
) -> list[tuple[Shape, torch.dtype]]:
    """The shape and type of each result for one matrix, given its shape and that of b."""
    (m, n), real, k = a, dtype.to_real(), min(a)
    if job in DETERMINANTS:
        return [((), dtype), ((), real)] if job == "slogdet" else [((), dtype)]
    if job == "eigh":
        return [((n,), real), (a, dtype)]
    if job == "svd":
        return [((m, k), dtype), ((k,), real), ((k, n), dtype)]
    return [(b or a, dtype)]
