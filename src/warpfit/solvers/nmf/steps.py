"""Iterations on models side by side, and what says that each has converged."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operand import Operand, row_grams
from warpfit.ops import nmf_update
from warpfit.ops.nmf_update.factor import Factor, Rule
from warpfit.solvers.nmf.problem import Problem, Settings

_RELAXATION = 1.8
_PASSES = (3, 6)
# Multiplicative rules cannot leave zero. The additive one overshoots to its floor, and must return.
_LEAST = {"mu": 1e-16, "additive": 1e-4}


def bytes_needed(operand: Operand, rank: int, models: int, settings: Settings) -> int:
    """An estimate: factors, units, products, their parts and the results."""
    columns = models * rank
    needed = 8 * columns * (sum(operand.shape) * operand.dtype.itemsize + 8 * rank)
    if operand.missing and settings.solver == "cd":
        needed += 24 * columns * (rank + 4) * max(operand.shape)
        columns *= (rank + 1) // 2
    return needed + operand.workspace(columns, [0, 1])


def _rule(problem: Problem, rank: int, mode: int) -> Rule:
    settings, beta = problem.settings, problem.settings.beta
    if settings.solver == "cd":
        # More passes spare iterations. They are cheap where a slice is long beside the rank.
        affordable = problem.operand.shape[1 - mode] // (16 * rank)
        return Rule(*problem.penalties(mode), _RELAXATION, int(np.clip(affordable, *_PASSES)))
    # Outside 1 ≤ β ≤ 2, this power keeps the loss falling (Févotte and Idier).
    power = 1 / (2 - beta) if beta < 1 else 1 / (beta - 1) if beta > 2 else 1
    step = settings.step if settings.solver == "additive" else 1
    return Rule(*problem.penalties(mode), step, power=power, least=_LEAST[settings.solver])


class Steps:
    """Works in place on `values (models, rank, size)`, and updates only those of `modes`."""

    def __init__(self, problem: Problem, values: list[Tensor], modes: Sequence[int]) -> None:
        self._problem, self._modes, self.values = problem, modes, values
        self._rules = [_rule(problem, values[0].shape[1], mode) for mode in range(2)]
        self._descends = problem.settings.solver == "cd"
        complete = problem.operand.missing is None
        by_grams = self._descends or (problem.loss.beta == 2 and complete)
        self._factors = [*map(Factor.of, values)] if by_grams else []

    def iterate(self, *, relaxed: bool = True) -> None:
        operand, loss, factors = self._problem.operand, self._problem.loss, self._factors
        units = [factor.units for factor in factors]
        for mode in self._modes:
            rule = self._rules[mode]
            if not factors:
                sums = operand.quotients(self.values, mode, loss)
                nmf_update.rescale(self.values[mode], *sums, rule)
                continue
            if self._descends and not relaxed:
                rule = rule._replace(step=1.0)
            products = next(operand.mttkrps(units, [mode]))
            grams = next(row_grams(operand.missing, units, [mode])) if operand.missing else None
            own, other = factors[mode], factors[1 - mode]
            nmf_update.least_squares(own, other, products, loss.scale, rule, grams)

    def reorder(self, order: Tensor) -> None:
        """Put the components in this order, which is the one that coordinate descent takes."""
        for factor in self._factors:
            factor.values.copy_(factor.values[:, order])
            factor.units.copy_(factor.units[:, order])
            factor.gram.copy_(factor.gram[:, order][:, :, order])

    def errors(self) -> np.ndarray:
        """The root of twice each model's divergence."""
        losses = self._problem.operand.divergence(self.values, self._problem.loss)
        return np.sqrt(2 * np.maximum(losses.numpy(force=True), 0))

    def slopes(self) -> np.ndarray:
        """Of the last descent: each model's free slopes, and what rounding alone would leave."""
        sums = torch.add(*(factor.slopes for factor in self._factors)).numpy(force=True)
        return sums.T * np.array([[1], [4 * self._problem.operand.noise]])
