"""Ranks of Poisson CP. An error is the root of the deviance, over that of the data's mean."""

import math
from copy import copy

import numpy as np
import torch

from warpfit.analysis.rank.in_turn import Family
from warpfit.analysis.rank.table import for_folds
from warpfit.data.operands.protocols import Held
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.driver import Driver
from warpfit.solvers.poisson.counts import Counts
from warpfit.solvers.poisson.search import search

# A model can rule out a cell that was held out, and one count there would then outweigh all else.
# So predictions get this share of the mean as well.
_BACKGROUND = 0.01


class PoissonFamily(Family):
    # Most of the deviance of low counts is noise, so even a real component takes little of it.
    margin, far = 0, 0

    def __init__(self, folds: Folds, settings: Settings, rng: np.random.Generator) -> None:
        self._folds, self._settings, self._rng = folds, settings, rng
        self._counts = Counts(folds.whole)
        self._null = self._counts.null_deviance() or 1

    def operand(self, rank: int) -> Held:
        return self._folds.whole

    def fits(self, rank: int, count: int) -> list[State]:
        return search(self._counts, rank, count, "random", self._settings, self._rng, Driver())

    def loss(self, fit: State) -> float:
        return 2 * self._counts.total * max(fit.loss, 0) / self._null

    def _held_out(self, training: Held, rank: int, count: int) -> float:
        own = copy(training)  # so that what it caches, which is as large as the data, goes with it
        whole, seen, stage = self._counts, Counts(own), for_folds(self._settings)
        best = search(seen, rank, count, "random", stage, self._rng, Driver())[0]
        level = _BACKGROUND * whole.total / whole.cells * math.sqrt(math.prod(own.shape))
        weights = torch.cat(
            [(1 - _BACKGROUND) * best.weights, best.weights.new_tensor([[level]])], 1
        )
        factors = [
            torch.cat([rows, torch.full_like(rows[:, :1], rows.shape[2] ** -0.5)], 1)
            for rows in best.factors
        ]
        return max(whole.deviance(weights, factors) - seen.deviance(weights, factors), 0)

    def held_out(self, rank: int, count: int) -> np.ndarray:
        return np.array([self._held_out(f, rank, count) for f in self._folds.training]) / self._null
