"""Iterations on models side by side."""

from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.protocols import NmfOperand
from warpfit.ops import nmf_update
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate
from warpfit.ops.nnls import LARGEST_RANK
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda.graph import Graphs
from warpfit.runtime.device import is_gpu
from warpfit.solvers.nmf.problem import Problem, Settings

_RELAXATION = 1.8
_PASSES = (2, 6)
_LEAST = 1e-16  # a multiplicative rule cannot leave zero, and a CPU is slow near it


def bytes_needed(operand: NmfOperand, rank: int, models: int, settings: Settings) -> int:
    """An estimate: factors, units, products, their parts and the results."""
    columns = models * rank
    products = operand.mttkrp_workspace(columns, [0, 1])
    needed = 8 * columns * (sum(operand.shape) * operand.dtype.itemsize + 8 * rank)
    if operand.missing and settings.solver == "cd":
        needed += 8 * columns * (rank + 4) * max(operand.shape)
        products = max(
            products, operand.missing.row_grams_workspace(models, rank, [0, 1])
        )  # in turn
    elif is_gpu(operand.device) and settings.solver != "cd":
        needed += 128 * ceil_div(rank, 8) * models * max(operand.shape)  # the quotient op's copy
    return needed + products


def multiplicative_rule(problem: Problem, mode: int) -> FactorUpdate:
    # Outside 1 ≤ β ≤ 2, this power keeps the loss falling (Févotte and Idier).
    beta = problem.settings.beta
    power = 1 / (2 - beta) if beta < 1 else 1 / (beta - 1) if beta > 2 else 1
    return FactorUpdate(*problem.penalties(mode), 1.0, power=power, least=_LEAST)


def rule_for(problem: Problem, rank: int, mode: int) -> FactorUpdate:
    settings = problem.settings
    if settings.solver == "cd":
        # More passes spare iterations. They are cheap where slices are long beside the rank.
        affordable = min(problem.operand.shape) // (4 * rank)
        return FactorUpdate(
            *problem.penalties(mode), _RELAXATION, int(np.clip(affordable, *_PASSES))
        )
    rule = multiplicative_rule(problem, mode)
    return rule._replace(step=settings.step) if settings.solver == "additive" else rule


def balanced(problem: Problem, factors: list[Tensor]) -> list[Tensor]:
    """Each component as long in W as in H, where no penalty decides that.

    The first steps of descent can leave them 10⁶ apart, which distorts the stopping rule and any
    distance between rows of W.
    """
    if problem.settings.solver != "cd" or any(problem.settings.alphas):
        return factors
    w, h = map(problem.operand.shards.lengths, factors, range(2))
    shift = (h.sqrt() / w.sqrt()).where((w > 0) & (h > 0), 1)
    return [factors[0] * shift, factors[1] / shift]


def tidied(problem: Problem, factors: list[Tensor]) -> list[Tensor]:
    """With zeros for what only waited to return: the floor, and a zero component's partner."""
    if problem.settings.solver != "cd":
        factors = [factor.masked_fill(factor <= _LEAST, 0) for factor in factors]
    alive = factors[0].any(1, keepdim=True) & factors[1].any(1, keepdim=True)
    return balanced(problem, [factor * alive for factor in factors])


class Descending(Protocol):
    def gradient_norms(self) -> np.ndarray:
        """`(2, models)`: the last descent's projected gradient, and the size of its terms."""


class Steps(Descending, Protocol):
    """Works in place on `values (models, rank, size)`: this process's slices, if sharded."""

    values: list[Tensor]
    has_iterated: bool

    def run(self, count: int, *, relaxed: bool = True) -> None:
        """So many iterations."""

    def reorder(self, order: Tensor) -> None:
        """Put the components in this order, which is the one that coordinate descent takes."""


class OperandSteps(Steps):
    """For any operand and rule. On a GPU, relaxed iterations are replayed as a graph."""

    def __init__(self, problem: Problem, values: list[Tensor], graphs: Graphs) -> None:
        self._problem, self.values = problem, values
        self._rules = [rule_for(problem, values[0].shape[1], mode) for mode in range(2)]
        self.has_iterated = False
        self._descends = problem.settings.solver == "cd"
        complete = problem.operand.missing is None
        by_grams = self._descends or (problem.loss.beta == 2 and complete)
        self._factors = [*map(Factor.of, values)] if by_grams else []
        self._operand = problem.operand.local
        for mode in range(len(self._factors)):
            self._join(mode)
        operand, (models, rank, _) = problem.operand, values[0].shape
        self._replay = graphs.replay(
            partial(self._iterate, relaxed=True),
            operand.device,
            capture=operand.capturable and rank <= LARGEST_RANK,
            workspace=bytes_needed(operand, rank, models, problem.settings),
        )

    def run(self, count: int, *, relaxed: bool = True) -> None:
        for _ in range(count):
            self._replay() if relaxed else self._iterate(relaxed=False)

    def _join(self, mode: int) -> None:
        """Each process has taken its own slices for the whole factor."""
        shards, factor = self._operand.shards, self._factors[mode]
        if mode == shards.mode:
            factor.gram.copy_(shards.all_reduce(factor.gram))
            factor.normalise()

    def _iterate(self, *, relaxed: bool) -> None:
        operand, loss, factors = self._operand, self._problem.loss, self._factors
        units, self.has_iterated = [factor.units for factor in factors], True
        for mode, rule in enumerate(self._rules):
            if not factors:
                sums = operand.gradient_parts(self.values, mode, loss)
                nmf_update.rescale(self.values[mode], *sums, rule)
                continue
            if self._descends and not relaxed:
                rule = rule._replace(step=1.0)
            products = next(operand.mttkrps(units, [mode]))
            own, other, grams = factors[mode], factors[1 - mode], None
            if operand.missing:  # a mode's own Gram matrix is not read
                cosines = other.cosines.expand(2, -1, -1, -1)
                grams = next(operand.missing.row_grams(units, [mode], cosines))
            nmf_update.least_squares(own, other, products, loss.scale, rule, grams)
            self._join(mode)

    def reorder(self, order: Tensor) -> None:
        for factor in self._factors:
            factor.values.copy_(factor.values[:, order])
            factor.units.copy_(factor.units[:, order])
            factor.gram.copy_(factor.gram[:, order][:, :, order])

    def gradient_norms(self) -> np.ndarray:
        shards = self._operand.shards
        both = (
            shards.all_reduce(factor.gradient_norms, mode)
            for mode, factor in enumerate(self._factors)
        )
        return shards.group.agreed(torch.add(*both)).numpy(force=True).T
