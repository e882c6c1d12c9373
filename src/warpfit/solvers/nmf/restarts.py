"""Fit many starts, as many at once as the memory allows."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from warpfit.runtime.memory import most_at_once, require
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.nmf.fit import Fitted, fit
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.start import nndsvd, random_start, random_starts
from warpfit.solvers.nmf.steps import bytes_needed

_MOST_AT_ONCE = 1024


def restarts(
    problem: Problem,
    rank: int,
    count: int,
    init: str | list[Tensor],
    rng: np.random.RandomState,
    progress: bool | None,
) -> Iterator[Fitted]:
    """Yield the fits as they end. The first starts from `init`, the rest at random."""
    operand, max_iter = problem.operand, problem.settings.max_iter
    needed = partial(bytes_needed, operand, rank, settings=problem.settings)
    at_once = most_at_once(min(count, _MOST_AT_ONCE), needed, operand.device)
    require(needed(at_once), operand.device, "Lower n_components, or use dtype='float32'")
    if init == "random":
        init = random_start(problem, rank, rng)
    elif isinstance(init, str):
        init = nndsvd(problem, rank, init, rng)
    else:
        init = [problem.in_own_units(factor, mode) for mode, factor in enumerate(init)]
    seeds = rng.randint(2**31, size=count - 1).tolist()

    def report(done: int) -> None:
        update(first // at_once * max_iter + done, "")

    firsts = range(0, count, at_once)
    with progress_bar("NMF iterations", len(firsts) * max_iter, progress) as update:
        for first in firsts:
            values = random_starts(problem, rank, seeds[max(first - 1, 0) : first + at_once - 1])
            if first == 0:
                values = [
                    torch.cat([f[None].to(v), v]).contiguous()
                    for f, v in zip(init, values, strict=True)
                ]
            for fitted in fit(problem, values, report, rng):
                if not all(factor.isfinite().all() for factor in fitted.factors):
                    raise ValueError(
                        "the fit overflowed. Use dtype='float64', a beta_loss nearer to 1, or a "
                        "start nearer to the data"
                    )
                yield fitted._replace(number=first + fitted.number)


def best_of(problem: Problem, fits: Iterator[Fitted]) -> Fitted:
    first, second = next(fits), next(fits, None)
    if second is None:  # spare a pass over the data
        return first

    def objective(fitted: Fitted) -> float:
        return problem.objective(fitted.factors, problem.divergence(fitted.factors))

    return min(chain([first, second], fits), key=objective)
