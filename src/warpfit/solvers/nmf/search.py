"""All the fits of one call. Where float64 is slow, they start in float32."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from warpfit.solvers.driver import Driver
from warpfit.solvers.mixed_precision import FINISHING_STEPS
from warpfit.solvers.nmf.fit import Fitted, Nmf
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import bytes_needed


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
    init: str | list[Tensor],
    rng: np.random.RandomState,
    driver: Driver,
) -> Nmf:
    if isinstance(init, str) and not driver.has_checkpoint:
        rough = problem.rough(partial(bytes_needed, problem.operand, rank, 1, problem.settings))
        if rough is not None:
            return _RoughNmf(rough, rank, n_init, init, rng)
    return Nmf(problem, rank, n_init, init, rng)


def best_fit(
    problem: Problem,
    rank: int,
    n_init: int,
    init: str | list[Tensor],
    rng: np.random.RandomState,
    driver: Driver,
) -> Fitted:
    method = _method(problem, rank, n_init, init, rng, driver)
    (best,) = driver.fit(method, driver.checkpoint.resumed(problem.operand))
    return method.completed(best, problem, driver) if isinstance(method, _RoughNmf) else best


def random_fits(
    problem: Problem, rank: int, n_init: int, rng: np.random.RandomState, driver: Driver
) -> Iterator[Fitted]:
    """Yield each as it ends."""
    method = _method(problem, rank, n_init, "random", rng, driver)
    for fitted in driver.each(method):
        yield (
            method.completed(fitted, problem, Driver()) if isinstance(method, _RoughNmf) else fitted
        )
