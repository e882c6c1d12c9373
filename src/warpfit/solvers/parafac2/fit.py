"""PARAFAC2 as a method for the driver. Its sweeps are its own, and all else is CP's."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers import subspace
from warpfit.solvers.als.fit import REMEDY, Als
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible, given_start, random_start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import Sweeper
from warpfit.solvers.driver import Driver
from warpfit.solvers.parafac2.slices import Projected
from warpfit.solvers.parafac2.sweeps import polar_work, sweeper_for

# Sweeps within a subspace read no data, so they go on for longer and to a finer tolerance.
_LONGER, _FINE_TOL = 4, 1e-8
# A ridge, over the fit's tol. Without it they would gain the last digits by cancelling components.
_FAINT_RIDGE = 10
_TURNS, _LIGHT = 4, 1e8  # starts there, if they cost less than a pass or than so many products


class Parafac2(Als):
    title = "PARAFAC2 sweeps"

    def __init__(
        self, data: Projected, settings: Settings, starts: Iterator[Start], n_init: int
    ) -> None:
        super().__init__(cast(Any, data), settings, starts, n_init)
        self._data = data
        self.wave_size = data.budget.reserve_wave(n_init, data.workspace, REMEDY)

    @property
    def idle_share(self) -> float:  # type: ignore[override]
        return 1 / 2

    def _sweeper(self, settings: Settings, graphs: Graphs) -> Sweeper:
        return sweeper_for(self._data, self._wave, settings, graphs)


def least_workspace(data: Projected, init: Start | str) -> int:
    to_start = subspace.bytes_needed(data.matrix, 1, data.shape[1]) if init == "svd" else 0
    return max(data.workspace(1), to_start)


def _start_from(c: Tensor, slices: int) -> Start:
    """A loading seldom changes its sign in a fit, so a begins positive."""
    a, b = normalize(c.new_ones(len(c), slices)), torch.eye(len(c), dtype=c.dtype, device=c.device)
    return Start(c.new_zeros(len(c)), [a, b, c])


def _svd_start(data: Projected, spare: Tensor, settings: Settings) -> Start:
    """The best fit within the columns' leading subspace, where each slice is a small square."""
    slices, rank, _ = data.shape
    basis = subspace.leading_subspace(data.matrix, 1, rank)
    if len(basis) < rank or 2 in settings.nonnegative:  # a subspace knows nothing of a bound
        return _start_from(torch.cat([basis, spare[len(basis) :]]), slices)
    limits = (
        _LONGER * settings.max_iter,
        _FINE_TOL,
        max(settings.ridge, _FAINT_RIDGE * min(settings.tol, 1e-5)),
    )
    stage = Settings(settings.modes, *limits, settings.updates)
    is_light = _TURNS * polar_work(data) <= max(data.matrix.shape[0] * data.shape[2] * rank, _LIGHT)
    turns = [torch.eye(rank, dtype=basis.dtype, device=basis.device)]
    turns += [subspace.scramble(rank, rank, seed) for seed in range(1, _TURNS * is_light)]
    starts = (_start_from(turn, slices) for turn in turns)
    best = Driver().fit(Parafac2(data.within(basis), stage, starts, len(turns)))[0]
    weights, (a, b, c) = best.as_start()
    return Start(weights, [a, b, c @ basis])


def _starts(
    data: Projected, init: Start | str, settings: Settings, rng: np.random.Generator
) -> Iterator[Start]:
    """The start that `init` asks for, then random ones without end."""
    slices, rank, width = data.shape

    def random_c() -> Tensor:
        return random_start([width], rank, rng).factors[0]

    if isinstance(init, Start):
        yield admissible(data, given_start(data, init, rng), settings)
    elif init == "svd":
        yield admissible(data, _svd_start(data, random_c(), settings), settings)
    while True:
        yield admissible(data, _start_from(random_c(), slices), settings)


def search(
    data: Projected,
    n_init: int,
    init: Start | str,
    settings: Settings,
    rng: np.random.Generator,
    driver: Driver,
) -> list[State]:
    """The fits, with the best first."""
    data.budget.require(least_workspace(data, init), REMEDY)
    return driver.fit(Parafac2(data, settings, _starts(data, init, settings, rng), n_init))
