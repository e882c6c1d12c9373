"""NMF as a method for the driver."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.driver import Method, Status, Step
from warpfit.solvers.mixed_precision import checking_type
from warpfit.solvers.nmf import compiled
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.start import PERIOD, first_start, random_starts, repeated
from warpfit.solvers.nmf.steps import OperandSteps, Steps, balanced, bytes_needed, tidied
from warpfit.solvers.nmf.stopping import CHECK_INTERVAL, Stopping

PLAIN = 3  # iterations before descent is over-relaxed
_LARGEST_WAVE = 1024
REMEDY = "Lower n_components, or use dtype='float32'"
OVERFLOW = (
    "the fit overflowed. Use dtype='float64', a beta_loss nearer to 1, or a start nearer to "
    "the data"
)


Init = str | list[Tensor] | tuple[int, ...]


class Fitted(NamedTuple):
    number: int  # its place among the starts
    factors: list[Tensor]  # (rank, size), in the problem's units
    n_iter: int
    converged: bool


class Nmf(Method[Fitted]):
    """The first of `n_init` fits starts from `init`, and the rest at random.

    An `init` that is a tuple has a seed for every start, as in an `Ensemble`.
    """

    title, check_interval = "NMF iterations", CHECK_INTERVAL

    def __init__(
        self,
        problem: Problem,
        rank: int,
        n_init: int,
        init: Init,
        rng: np.random.RandomState,
    ) -> None:
        self._problem, self._rank, self._init, self._rng = problem, rank, init, rng
        self._operand, self._settings = problem.operand, problem.settings
        self._stopping, self.max_iter, self.n_init = (
            Stopping(problem),
            self._settings.max_iter,
            n_init,
        )
        self._needed = partial(bytes_needed, self._operand, rank, settings=self._settings)
        most = min(n_init, _LARGEST_WAVE)
        self.wave_size = self._operand.budget.reserve_wave(most, self._needed, REMEDY)

    def _starts(self, numbers: range) -> list[Tensor]:
        if isinstance(self._init, tuple):
            own = self._init[numbers.start : numbers.stop]
            pattern, h = random_starts(self._problem, self._rank, own, PERIOD)
            return [repeated(pattern, 0, self._operand.shape[0]), h]
        if numbers.start == 0:
            init = first_start(self._problem, self._rank, self._init, self._rng)
            self._seeds = self._rng.randint(2**31, size=self.n_init - 1).tolist()
            self._first_shuffle = self._rng.get_state(legacy=False)
        elif self._settings.shuffle:  # so that a start's iterates are the same in any wave
            self._rng.set_state(self._first_shuffle)
        seeds = self._seeds[max(numbers.start - 1, 0) : numbers.stop - 1]
        values = random_starts(self._problem, self._rank, seeds)
        if numbers.start > 0:
            return values
        pairs = zip(init, values, strict=True)
        return [torch.cat([first[None].to(rest), rest]).contiguous() for first, rest in pairs]

    def _steps(self, values: list[Tensor], graphs: Graphs) -> Steps:
        if kind := compiled.steps_for(self._problem, self._rank):
            return kind(self._problem, values)
        return OperandSteps(self._problem, values, graphs)

    def start(self, numbers: range) -> None:
        """It makes the first iterations too, which set the scale of the stopping rule."""
        super().start(numbers)
        self._values, self.n_iter = [], min(PLAIN, self.max_iter)
        self._numbers = np.array(numbers)
        self._order = np.arange(self._rank)  # where shuffling has left the components
        with Graphs() as graphs:
            steps = self._steps(self._operand.shards.owned(self._starts(numbers)), graphs)
            self._measures = self._stopping.errors_before(steps)
            steps.run(1, relaxed=False)
            self._stopping.after_first(steps, self._measures)
            steps.run(self.n_iter - 1, relaxed=False)
            if self.n_iter == self.max_iter and self._settings.solver != "cd":
                self._check(steps, self.n_iter)
        self._values = balanced(self._problem, steps.values)  # (models, rank, size)

    def stepper(self, graphs: Graphs) -> Step:
        return partial(self._step, self._steps(self._values, graphs))

    def _step(self, steps: Steps, count: int) -> None:
        if self._settings.shuffle and self._settings.solver == "cd":
            for _ in range(count):
                shuffled = self._rng.permutation(self._rank)
                steps.reorder(torch.from_numpy(shuffled).to(self._operand.device))
                self._order = self._order[shuffled]
                steps.run(1)
        else:
            steps.run(count)
        self._check(steps, self.n_iter + count)

    def _check(self, steps: Steps, n_iter: int) -> None:
        met = self._stopping.met(steps, self._measures, n_iter)
        for status, converged in zip(self.statuses, met.tolist(), strict=True):
            status.converged = converged

    def _result(self, factors: list[Tensor], model: int) -> list[Tensor]:
        return tidied(self._problem, self._operand.shards.joined(factors))

    def take_up(self, rough: Fitted, measures: np.ndarray) -> None:
        """Go on with one model of the rough problem, whose stopping rule had these `measures`."""
        self._values = [factor.double()[None].contiguous() for factor in rough.factors]
        self._numbers, self._order = np.array([rough.number]), np.arange(self._rank)
        self._measures, self.n_iter, self.statuses = measures, rough.n_iter, [Status()]
        self._stopping.taken_up_at = rough.n_iter

    def finish(self, models: list[int]) -> Iterator[Fitted]:
        for model in models:
            factors = self._result(
                [factor[model, self._order.argsort()] for factor in self._values], model
            )
            if not all(factor.isfinite().all() for factor in factors):
                raise ValueError(OVERFLOW)
            converged = self.statuses[model].converged
            yield Fitted(int(self._numbers[model]), factors, self.n_iter, converged)

    def loss(self, model: Fitted) -> float:
        divergence = self._problem.divergence(model.factors, checking_type(self._operand))
        return self._problem.objective(model.factors, divergence)

    def keep(self, models: list[int]) -> None:
        self._values, self._numbers = [f[models] for f in self._values], self._numbers[models]
        self._measures, self.statuses = (
            self._measures[:, models],
            [self.statuses[m] for m in models],
        )

    def state(self, results: Sequence[Fitted]) -> dict[str, Any]:
        wave = {
            "values": self._operand.shards.joined(self._values),
            "numbers": self._numbers,
            "running": [not status.ended for status in self.statuses],
            "converged": [status.converged for status in self.statuses],
            "marks": self._measures,
            "order": self._order,
            "done": self.n_iter,
        }
        random = {"first_shuffle": self._first_shuffle, "rng": self._rng.get_state(legacy=False)}
        return {"batch": wave, "seeds": self._seeds, "best": results and results[0]} | random

    def resume(self, saved: dict[str, Any]) -> list[Fitted]:
        wave, self._seeds, self._first_shuffle = (
            saved["batch"],
            saved["seeds"],
            saved["first_shuffle"],
        )
        self._operand.budget.require(self._needed(len(wave["running"])), REMEDY)
        self._values, self._numbers = self._operand.shards.owned(wave["values"]), wave["numbers"]
        self._measures, self._order, self.n_iter = wave["marks"], wave["order"], wave["done"]
        # Older releases saved only after the converged models had ended.
        flags = zip(wave["running"], wave.get("converged", repeat(False)), strict=False)
        self.statuses = [Status(converged=met, ended=not running) for running, met in flags]
        if self._settings.shuffle:
            self._rng = deepcopy(self._rng)  # it may be NumPy's global one
            self._rng.set_state(saved["rng"])
        return [Fitted(*saved["best"])] if saved["best"] else []
