"""Iterate models side by side until each has converged."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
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


@dataclass
class Batch:
    """All that a fit needs to go on."""

    values: list[Tensor]  # (models, rank, size)
    numbers: np.ndarray  # each model's place among the starts
    running: np.ndarray
    marks: np.ndarray  # of `Stopping`
    order: np.ndarray  # where shuffling has left the components
    done: int

    @classmethod
    def begin(cls, problem: Problem, values: list[Tensor], first: int) -> "Batch":
        """After the first iterations. The models are numbered from `first`."""
        (models, rank, _), done = values[0].shape, min(_PLAIN, problem.settings.max_iter)
        steps, stopping = Steps(problem, problem.operand.shards.owned(values)), Stopping(problem)
        marks = stopping.marks_before(steps)
        for iteration in range(done):
            steps.iterate(relaxed=False)
            if iteration == 0:
                stopping.after_first(steps, marks)
        numbers, running = first + np.arange(models), np.ones(models, bool)
        return cls(balanced(problem, steps.values), numbers, running, marks, np.arange(rank), done)

    def drop_finished(self) -> None:
        kept = np.flatnonzero(self.running)
        self.values = [factor[kept] for factor in self.values]
        self.numbers, self.running = self.numbers[kept], self.running[kept]
        self.marks = self.marks[:, kept]


def fit(
    problem: Problem, batch: Batch, report: Callable[[Batch], None], rng: np.random.RandomState
) -> Iterator[Fitted]:
    """Yield each model as it ends. `rng` is for shuffling."""
    operand, settings, (models, rank, _) = problem.operand, problem.settings, batch.values[0].shape
    stopping, workspace = Stopping(problem), bytes_needed(operand, rank, models, settings)
    capture = operand.capturable and rank <= LARGEST_RANK
    batch.values = operand.shards.owned(batch.values)
    while True:
        steps = Steps(problem, batch.values)
        iterate = Replay(steps.iterate, operand.device, capture=capture, workspace=workspace)
        with closing(iterate):
            # Finished models ride along until they are half of the batch.
            while 2 * batch.running.sum() > len(batch.running):
                due = min(batch.done - batch.done % CHECK_EVERY + CHECK_EVERY, settings.max_iter)
                for _ in range(batch.done, due):
                    if settings.shuffle and settings.solver == "cd":
                        shuffled = rng.permutation(rank)
                        steps.reorder(torch.from_numpy(shuffled).to(operand.device))
                        batch.order = batch.order[shuffled]
                    iterate()
                met, batch.done = stopping.met(steps, batch.marks, due), due
                for model in np.flatnonzero(batch.running & (met | (due == settings.max_iter))):
                    factors = [factor[model, batch.order.argsort()] for factor in batch.values]
                    factors = tidied(problem, operand.shards.joined(factors))
                    batch.running[model] = False
                    yield Fitted(int(batch.numbers[model]), factors, due, bool(met[model]))
                report(batch)
        if not batch.running.any():
            return
        batch.drop_finished()
