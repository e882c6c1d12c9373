"""Iterate models side by side until each meets scikit-learn's stopping rule."""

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

CHECK_EVERY = 10
_PLAIN = 3  # iterations before descent is over-relaxed
# scikit-learn sums slopes during a pass, which makes its first sum smaller than ours. With this
# factor, one `tol` takes the loss about as low as there, or lower.
_STRICTER = 0.3


class Fitted(NamedTuple):
    number: int  # its place among the starts
    factors: list[Tensor]  # (rank, size), in the problem's units
    n_iter: int
    converged: bool


class _Stopping:
    """Descent ends when its free slopes are `tol` of the first. The other rules end when the error
    falls between two checks by less than `tol` of the first error."""

    def __init__(self, problem: Problem, steps: Steps) -> None:
        self._tol, self._descends = problem.settings.tol, problem.settings.solver == "cd"
        self._problem = problem
        self._last_check = torch.cuda.Event() if steps.values[0].is_cuda else None
        unknown = self._descends or not self._tol
        self._first = self._last = (
            np.zeros(len(steps.values[0])) if unknown else problem.errors(steps.values)
        )

    def after_first(self, steps: Steps) -> None:
        if self._descends and self._tol:
            self._first = _STRICTER * steps.slopes()[0]

    def met(self, steps: Steps, done: int) -> np.ndarray:
        if not self._tol:
            if self._last_check is not None:  # far ahead of the card, the host would miss Ctrl-C
                self._last_check.synchronize()
                self._last_check.record()
            return np.zeros(len(self._first), bool)
        if self._descends:
            slopes, floor = steps.slopes()
            return (slopes <= np.maximum(self._tol * self._first, floor)) & (done > _PLAIN)
        before, self._last = self._last, self._problem.errors(steps.values)
        interval = (done - 1) % CHECK_EVERY + 1  # the last may be short
        return abs(before - self._last) <= self._tol * self._first * interval / CHECK_EVERY

    def keep(self, models: np.ndarray) -> None:
        self._first, self._last = self._first[models], self._last[models]


def fit(
    problem: Problem,
    values: list[Tensor],
    report: Callable[[int], None],
    rng: np.random.RandomState,
) -> Iterator[Fitted]:
    """Yield each model of `values (models, rank, size)` as it ends. `rng` is for shuffling."""
    operand, settings, (models, rank, _) = problem.operand, problem.settings, values[0].shape
    steps = Steps(problem, values)
    stopping, workspace = _Stopping(problem, steps), bytes_needed(operand, rank, models, settings)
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
