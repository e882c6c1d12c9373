"""Iterate models side by side until each has converged."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.solvers.nmf import compiled
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import OperandSteps, Steps, balanced, tidied
from warpfit.solvers.nmf.stopping import CHECK_EVERY, Stopping

_PLAIN = 3  # iterations before descent is over-relaxed


def _steps(problem: Problem, values: list[Tensor]) -> closing[Steps]:
    return closing(
        (compiled.steps_for(problem, values[0].shape[1]) or OperandSteps)(problem, values)
    )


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
        stopping = Stopping(problem)
        with _steps(problem, problem.operand.shards.owned(values)) as steps:
            marks = stopping.marks_before(steps)
            steps.run(1, relaxed=False)
            stopping.after_first(steps, marks)
            steps.run(done - 1, relaxed=False)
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
    operand, settings, rank = problem.operand, problem.settings, batch.values[0].shape[1]
    stopping, batch.values = Stopping(problem), operand.shards.owned(batch.values)
    while True:
        with _steps(problem, batch.values) as steps:
            # Finished models ride along until they are half of the batch.
            while 2 * batch.running.sum() > len(batch.running):
                due = min(batch.done - batch.done % CHECK_EVERY + CHECK_EVERY, settings.max_iter)
                if settings.shuffle and settings.solver == "cd":
                    for _ in range(batch.done, due):
                        shuffled = rng.permutation(rank)
                        steps.reorder(torch.from_numpy(shuffled).to(operand.device))
                        batch.order = batch.order[shuffled]
                        steps.run(1)
                else:
                    steps.run(due - batch.done)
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
