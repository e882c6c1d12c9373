"""Decomposition: solve a working set of each problem, update all the gradients, and repeat."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo import solve_sets
from warpfit.ops.smo.duals import STEPS_EACH, Duals
from warpfit.runtime.cpu.views import library_and_views
from warpfit.solvers.svm.cache import RowCache
from warpfit.solvers.svm.plan import Settings

_AT_BOUND = -1e300  # above the −inf of a variable that is in the working set already
_LEAST_STEPS = 100  # that a round counts as, so that a stalled problem ends too


class Solution(NamedTuple):
    coefficients: Tensor  # a column for each sample; with classes, a row for each other class
    intercepts: np.ndarray  # this and the rest have one for each machine
    gaps: np.ndarray
    steps: np.ndarray
    sigmoids: np.ndarray = np.zeros((2, 0))  # slopes and offsets, if there are probabilities


def kkt_violations(duals: Duals) -> tuple[Any, Any]:
    """Upwards and downwards, for each variable. A problem's gap is the sum of the two greatest."""
    xp, (beta, gradient, low, high) = library_and_views(*duals[1:5])
    return xp.where(beta < high, gradient, _AT_BOUND), xp.where(beta > low, -gradient, _AT_BOUND)


def _greatest(values: Any, count: int) -> Tensor:
    """The places of so many in each row, in any order."""
    if isinstance(values, Tensor):
        return values.topk(count, sorted=False).indices
    return torch.from_numpy(values.argpartition(-count)[:, -count:])


def _working_sets(duals: Duals, kept: Tensor, size: int) -> Tensor:
    """`kept`, then the variables that are furthest from their optimum."""
    for violation, length in zip(
        kkt_violations(duals), [(kept.shape[1] + size) // 2, size], strict=True
    ):
        torch.as_tensor(violation, device=kept.device).scatter_(1, kept, -math.inf)
        kept = torch.cat([kept, _greatest(violation, length - kept.shape[1])], 1)
    return kept


def outcomes(duals: Duals) -> Tensor:
    """Three rows: each problem's intercept, gap and steps.

    The intercept is the free variables' gradient, or else between those at their bounds.
    """
    xp, (beta, gradient, low, high, steps) = library_and_views(*duals[1:])
    top, bottom = (xp.amax(violation, 1) for violation in kkt_violations(duals))
    count = (is_free := (low < beta) & (beta < high)).sum(1)
    mean = xp.where(is_free, gradient, 0).sum(1) / (count + (count == 0))
    # A fold may lack a class, and then all its variables stand on one side.
    between = xp.where(top > _AT_BOUND, top, -bottom) - xp.where(bottom > _AT_BOUND, bottom, -top)
    found = xp.stack([xp.where(count > 0, mean, between / 2), top + bottom, steps])
    return torch.as_tensor(found, device=duals.beta.device)


def _solve_whole(duals: Duals, cache: RowCache, settings: Settings) -> Iterator[int]:
    """Problems that are one set each need no other rows of the matrix."""
    problems, length = duals.beta.shape
    sets = torch.arange(length, device=duals.beta.device).expand(problems, -1).contiguous()
    matrices = cache.among(duals.members)
    solved = 0
    while solved < problems:
        most = duals.steps.numpy(force=True) + STEPS_EACH * length  # which one call may reach
        solve_sets(duals, sets, matrices, settings.tol, settings.most_steps)
        yield (solved := int(np.count_nonzero(duals.steps.numpy(force=True) < most)))


def _solve_by_sets(duals: Duals, cache: RowCache, size: int, settings: Settings) -> Iterator[int]:
    """Finished problems go back into `duals`, and the others go on in a copy."""
    active, sets = duals, duals.members[:, :0]
    numbers = torch.arange(len(sets), device=sets.device)
    for turns_left in reversed(range(settings.most_steps // _LEAST_STEPS + _LEAST_STEPS)):
        # The newer half stays, or the rounds would zigzag.
        sets = _working_sets(active, sets[:, size // 2 :], size)
        samples = active.members.gather(1, sets)
        changes = solve_sets(active, sets, cache.among(samples), settings.tol, settings.most_steps)
        going = np.flatnonzero(cache.apply(active, samples, changes) & (turns_left > 0))
        if len(going) < len(sets):
            if active is not duals:
                for name in ("beta", "gradient", "steps"):
                    getattr(duals, name)[numbers] = getattr(active, name)
            rest = torch.from_numpy(going).to(sets.device)
            numbers, sets, active = numbers[rest], sets[rest], Duals(*(p[rest] for p in active))
        yield len(duals.beta) - len(going)
        if not len(going):
            return


def rounds(
    duals: Duals,
    cache: RowCache,
    set_size: int,
    settings: Settings,
    tick: Callable[[int, int], None],
) -> None:
    """Solve `duals` in place. After each round, `tick` gets the problems solved and the rounds."""
    if cache.try_without(duals, settings):
        solving = iter([len(duals.steps)])
    elif duals.beta.shape[1] <= set_size:
        solving = _solve_whole(duals, cache, settings)
    else:
        solving = _solve_by_sets(duals, cache, set_size, settings)
    for turn, solved in enumerate(solving, 1):
        tick(solved, turn)
