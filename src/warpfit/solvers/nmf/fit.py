"""Iterate models side by side until each has converged."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.nnls import LARGEST_RANK
from warpfit.runtime.graph import Replay
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import Steps, balanced, bytes_needed, tidied
from warpfit.solvers.nmf.stopping import CHECK_EVERY, Stopping

_PLAIN = 3  # iterations before descent is over-relaxed


class Fitted(NamedTuple):
    number: int  # its place among the starts
    factors: list[Tensor]  # (rank, size), in the problem's units
    n_iter: int
    converged: bool


def fit(
    problem: Problem,
    values: list[Tensor],
    report: Callable[[int], None],
    rng: np.random.RandomState,
) -> Iterator[Fitted]:
    """Yield each model of `values (models, rank, size)` as it ends. `rng` is for shuffling."""
    operand, settings, (models, rank, _) = problem.operand, problem.settings, values[0].shape
    steps = Steps(problem, values)
    stopping, workspace = Stopping(problem, steps), bytes_needed(operand, rank, models, settings)
    numbers, running, order = np.arange(models), np.ones(models, bool), torch.arange(rank)
    capture = operand.capturable and rank <= LARGEST_RANK
    done = min(_PLAIN, settings.max_iter)
    for iteration in range(done):
        steps.iterate(relaxed=False)
        if iteration == 0:
            stopping.after_first(steps)
    steps = Steps(problem, balanced(problem, steps.values))

    while True:
        iterate = Replay(steps.iterate, operand.device, capture=capture, workspace=workspace)
        with closing(iterate):
            # Finished models ride along until they are half of the batch.
            while 2 * running.sum() > len(running):
                due = min(done - done % CHECK_EVERY + CHECK_EVERY, settings.max_iter)
                for _ in range(done, due):
                    if settings.shuffle and settings.solver == "cd":
                        shuffled = torch.from_numpy(rng.permutation(rank))
                        steps.reorder(shuffled.to(operand.device))
                        order = order[shuffled]
                    iterate()
                met, done = stopping.met(steps, due), due
                report(done)
                for model in np.flatnonzero(running & (met | (done == settings.max_iter))):
                    factors = [factor[model, order.argsort()] for factor in steps.values]
                    running[model] = False
                    yield Fitted(
                        int(numbers[model]), tidied(problem, factors), done, bool(met[model])
                    )
        if not running.any():
            return
        kept = np.flatnonzero(running)
        steps = Steps(problem, [factor[kept] for factor in steps.values])
        stopping.keep(kept)
        numbers, running = numbers[kept], running[kept]
