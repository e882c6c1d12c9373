"""All the fits of one call. Where float64 is slow, they start in float32."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.runtime.device import has_slow_float64
from warpfit.solvers.driver import Driver
from warpfit.solvers.mixed_precision import FINISHING_STEPS
from warpfit.solvers.nmf import compiled
from warpfit.solvers.nmf.ensemble import Ensemble, Found, Start
from warpfit.solvers.nmf.fit import Fitted, Init, Nmf
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import bytes_needed
from warpfit.solvers.subspace import unit_rows


class _RoughNmf(Nmf):
    """It keeps what its results need to go on: their stopping measures, and their floors."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._final_measures: dict[int, np.ndarray] = {}

    def _result(self, factors: list[Tensor], model: int) -> list[Tensor]:
        self._final_measures[int(self._numbers[model])] = self._measures[:, [model]]
        return factors

    def completed(self, fitted: Fitted, problem: Problem, driver: Driver) -> Fitted:
        method = Nmf(problem, self._rank, 1, self._init, self._rng)
        method.take_up(fitted, self._final_measures[fitted.number])
        return driver.go_on(method, FINISHING_STEPS)


def _method(
    problem: Problem,
    rank: int,
    n_init: int,
    init: Init,
    rng: np.random.RandomState,
    driver: Driver,
) -> Nmf:
    if not isinstance(init, list) and not driver.has_checkpoint:
        rough = problem.rough(partial(bytes_needed, problem.operand, rank, 1, problem.settings))
        if rough is not None:
            return _RoughNmf(rough, rank, n_init, init, rng)
    return Nmf(problem, rank, n_init, init, rng)


def best_fit(
    problem: Problem,
    rank: int,
    n_init: int,
    init: Init,
    rng: np.random.RandomState,
    driver: Driver,
) -> Fitted:
    method = _method(problem, rank, n_init, init, rng, driver)
    (best,) = driver.fit(method, driver.checkpoint.resumed(problem.operand))
    return method.completed(best, problem, driver) if isinstance(method, _RoughNmf) else best


def _by_rank(problem: Problem, starts: Sequence[Start], driver: Driver) -> Iterator[Found]:
    first, unused = 0, np.random.RandomState(0)
    for rank, run in groupby(starts, lambda start: start.rank):
        seeds = tuple(start.seed for start in run)
        method = _method(problem, rank, len(seeds), seeds, unused, driver)
        for fitted in driver.each(method):
            if isinstance(method, _RoughNmf):
                fitted = method.completed(fitted, problem, Driver())
            components = unit_rows(fitted.factors[1].double())[0].to("cpu", problem.operand.dtype)
            yield Found(first + fitted.number, components, fitted.converged)
        first += len(seeds)


def random_fits(problem: Problem, starts: Sequence[Start], driver: Driver) -> Iterator[Found]:
    """Yield each as it ends. All ranks share each pass, unless another way is quicker."""
    operand = problem.operand
    is_least_squares = problem.settings.solver == "cd" and operand.missing is None
    has_rough_copy = operand.dtype == torch.float64 and has_slow_float64(operand.device)
    is_compiled = compiled.steps_for(problem, max(start.rank for start in starts)) is not None
    if not is_least_squares or (
        isinstance(operand, DenseOperand) and (has_rough_copy or is_compiled)
    ):
        return _by_rank(problem, starts, driver)
    return driver.each(Ensemble(problem, starts))
