"""Decomposition: solve a working set of each problem, update all the gradients, and repeat."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.distances import among
from warpfit.ops.smo import solve_sets
from warpfit.ops.smo.duals import Duals
from warpfit.solvers.kernel_space import KernelSpace
from warpfit.solvers.svm.cache import RowCache

_AT_BOUND = -1e300  # above the −inf of a variable that is in the working set already
_LEAST_STEPS = 100  # that a round counts as, so that a stalled problem ends too


def kkt_violations(duals: Duals) -> tuple[Tensor, Tensor]:
    """Upwards and downwards, for each variable. A problem's gap is the sum of the two greatest."""
    rising = torch.where(duals.beta < duals.high, duals.gradient, _AT_BOUND)
    return rising, torch.where(duals.beta > duals.low, -duals.gradient, _AT_BOUND)


def _working_sets(duals: Duals, kept: Tensor, size: int) -> Tensor:
    """`kept`, then the variables that are furthest from their optimum."""
    for violation, length in zip(
        kkt_violations(duals), [(kept.shape[1] + size) // 2, size], strict=True
    ):
        fresh = violation.scatter_(1, kept, -math.inf).topk(length - kept.shape[1], sorted=False)
        kept = torch.cat([kept, fresh.indices], 1)
    return kept


def rounds(
    duals: Duals,
    space: KernelSpace,
    cache: RowCache,
    set_size: int,
    tol: float,
    most_steps: int,
    tick: Callable[[], None],
) -> Iterator[tuple[np.ndarray, Duals]]:
    """Yields the numbers of some problems and their solutions, as they finish."""
    problems, length = duals.beta.shape
    active, device = np.arange(problems), duals.beta.device
    sets = torch.arange(length if length <= set_size else 0, device=device).repeat(problems, 1)
    for _ in range(most_steps // _LEAST_STEPS + _LEAST_STEPS):
        if length > set_size:  # the newer half stays, or the rounds would zigzag
            sets = _working_sets(duals, sets[:, set_size // 2 :], set_size)
        samples = duals.members.gather(1, sets)
        changes = solve_sets(
            duals, sets, among(space.centres, space.function, samples), tol, most_steps
        )
        moved = torch.where(changes != 0, samples, -1).numpy(force=True)
        cache.apply(duals, moved, changes)
        tick()
        if not (going := (moved >= 0).any(1)).all():
            done, rest = (torch.from_numpy(np.flatnonzero(m)).to(device) for m in (~going, going))
            yield active[~going], Duals(*(part[done] for part in duals))
            if len(rest) == 0:
                return
            active, duals, sets = active[going], Duals(*(part[rest] for part in duals)), sets[rest]
    yield active, duals
