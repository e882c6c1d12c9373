"""Coordinate descent for a small fit on a CPU: one compiled call for each model, on threads."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.dense import DenseOperand
from warpfit.data.masked import MaskedOperand
from warpfit.data.sparse_operand import SparseOperand
from warpfit.runtime.threads import share
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import Steps, rule_for

# Multiplications in a model's iteration. Above them, threads within it repay PyTorch's calls.
_MOST_WORK = 1 << 24
_MOST_CELLS = 1 << 21
_WORK_A_THREAD = 1 << 21  # that repays waking one


def _cells(problem: Problem) -> int:
    operand = problem.operand
    sparse = isinstance(operand, SparseOperand)
    return len(operand.entries.values) if sparse else math.prod(operand.shape)  # type: ignore[attr-defined]


def _work(problem: Problem, rank: int) -> int:
    return 2 * rank * _cells(problem) + 6 * rank**2 * sum(problem.operand.shape)


def applies(problem: Problem, rank: int) -> bool:
    operand = problem.operand
    return (
        operand.device.type == "cpu"
        and problem.settings.solver == "cd"
        and type(operand) in (DenseOperand, MaskedOperand, SparseOperand)
        and _cells(problem) <= _MOST_CELLS
        and _work(problem, rank) <= _MOST_WORK
        and operand.make_room(24 * _cells(problem))
    )


class CompiledSteps(Steps):
    def __init__(self, problem: Problem, values: list[Tensor]) -> None:
        from warpfit.ops.small_fits.nmf import iterate
        from warpfit.ops.spmm.cpu import arrays_of

        operand, scale, (models, rank, _) = problem.operand, problem.loss.scale, values[0].shape
        self._iterate, self.values, self.has_iterated = iterate, values, False
        self._rules = [rule_for(problem, rank, mode) for mode in range(2)]
        self._slopes, self._work = np.zeros((models, 2)), _work(problem, rank)
        dense: Any = None
        sparse: Any = None
        marks: Any = None
        if isinstance(operand, SparseOperand):
            parts = (arrays_of(operand.entries.matrix(mode)) for mode in range(2))
            sparse = tuple((*places, entries.astype(float) * scale) for *places, entries in parts)
        else:
            cells = operand.ttm_chain([None, None]).numpy().astype(float) * scale
            dense = cells.T.copy(), np.ascontiguousarray(cells)
        if isinstance(operand, MaskedOperand):
            marks = tuple(
                (m.words.numpy().view(np.uint32), m.of_missing.numpy()) for m in operand.marks
            )
        self._data = dense, sparse, marks

    def run(self, count: int, *, relaxed: bool = True) -> None:
        rules = tuple((r if relaxed else r._replace(step=1.0)).of_descent for r in self._rules)
        w, h = (factor.numpy() for factor in self.values)

        def work(models: Iterator[int]) -> None:
            for m in models:
                wide = w[m].astype(float), h[m].astype(float)
                self._iterate(*self._data, wide, rules, count, self._slopes[m])
                w[m], h[m] = wide

        if count:
            worth = self._work * count * len(w) // _WORK_A_THREAD
            share(work, range(len(w)), min(torch.get_num_threads(), worth))
            self.has_iterated = True

    def reorder(self, order: Tensor) -> None:
        for factor in self.values:
            factor.copy_(factor[:, order])

    def slopes(self) -> np.ndarray:
        return self._slopes.T

    def close(self) -> None:
        pass
