"""Coordinate descent on a CPU in compiled loops: for small dense data, and all sparse data."""

import math
from itertools import product

import numpy as np
from torch import Tensor

from warpfit.data.inputs.work import is_small, sweep_work
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.masked import MaskedOperand
from warpfit.data.operands.sparse import SparseOperand
from warpfit.runtime.cpu.threads import for_each, threads_for
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import Steps, rule_for

_MOST_SPARSE_RANK = 128  # above which the pieces' Gram matrices would outgrow the factors
Rules = tuple[tuple[int, float, float, float], ...]  # each mode's `FactorUpdate.of_descent`


class _CompiledSteps(Steps):
    def __init__(self, problem: Problem, values: list[Tensor]) -> None:
        self.values, self.has_iterated = values, False
        self._rules = [rule_for(problem, values[0].shape[1], mode) for mode in range(2)]
        self._gradient_norms = np.zeros((len(values[0]), 2))
        self._work = len(values[0]) * sweep_work(
            problem.operand.shape, problem.operand.nnz, values[0].shape[1]
        )

    def _run(self, count: int, rules: Rules) -> None:
        raise NotImplementedError

    def run(self, count: int, *, relaxed: bool = True) -> None:
        if count:
            rules = (rule if relaxed else rule._replace(step=1.0) for rule in self._rules)
            self._run(count, tuple(rule.of_descent for rule in rules))
            self.has_iterated = True

    def reorder(self, order: Tensor) -> None:
        for factor in self.values:
            factor.copy_(factor[:, order])

    def gradient_norms(self) -> np.ndarray:
        return self._gradient_norms.T


class _DenseSteps(_CompiledSteps):
    """In float64. A thread takes a whole model."""

    def __init__(self, problem: Problem, values: list[Tensor]) -> None:
        super().__init__(problem, values)
        operand = problem.operand
        cells = operand.ttm_chain([None, None]).numpy().astype(float) * problem.loss.scale
        self._cells, self._marks = (cells.T.copy(), np.ascontiguousarray(cells)), None
        if isinstance(operand, MaskedOperand):
            self._marks = tuple(marks.arrays for marks in operand.marks)

    def _run(self, count: int, rules: Rules) -> None:
        from warpfit.ops.small_fits.nmf import iterate

        w, h = (factor.numpy() for factor in self.values)

        def work(m: int) -> None:
            wide = w[m].astype(float), h[m].astype(float)
            iterate(self._cells, self._marks, wide, rules, count, self._gradient_norms[m])
            w[m], h[m] = wide

        for_each(work, range(len(w)), threads_for(count * self._work))


class _SparseSteps(_CompiledSteps):
    """A thread takes some rows of one model."""

    def __init__(self, problem: Problem, values: list[Tensor]) -> None:
        from warpfit.ops.spmm.cpu import arrays_of, pieces_of

        super().__init__(problem, values)
        operand, rank = problem.operand, values[0].shape[1]
        assert isinstance(operand, SparseOperand)
        matrices = [operand.entries.matrix(mode) for mode in range(2)]
        self._matrices, self._scale = [*map(arrays_of, matrices)], problem.loss.scale
        self._pieces = [pieces_of(matrix, rank) for matrix in matrices]
        self._copy_factors()

    def _copy_factors(self) -> None:
        from warpfit.ops.spmm.cpu import by_slices

        self._by_slices = [*map(by_slices, self.values)]
        self._gram = ((h := self.values[1].double()) @ h.mT).numpy()

    def reorder(self, order: Tensor) -> None:
        super().reorder(order)
        self._copy_factors()

    def _update(self, mode: int, rule: tuple[int, float, float, float]) -> np.ndarray:
        from warpfit.ops.small_fits.nmf import update_sparse_rows

        factor, matrix, pieces = self.values[mode].numpy(), self._matrices[mode], self._pieces[mode]
        sums = np.empty((len(factor), len(pieces), self._gram[0].size + 2))

        def work(part: tuple[int, int]) -> None:
            m, piece = part
            own = factor[m], self._by_slices[mode][m]
            other = self._by_slices[1 - mode][m], self._gram[m]
            update_sparse_rows(
                matrix, own, other, self._scale, rule, *pieces[piece], sums[m, piece]
            )

        for_each(
            work, product(range(len(factor)), range(len(pieces))), threads_for(self._work // 2)
        )
        self._gram = sums[..., :-2].sum(1).reshape(self._gram.shape)
        return sums[..., -2:].sum(1)

    def _run(self, count: int, rules: Rules) -> None:
        for _ in range(count):
            self._gradient_norms = self._update(0, rules[0]) + self._update(1, rules[1])


def steps_for(problem: Problem, rank: int) -> type[_CompiledSteps] | None:
    operand, cells = problem.operand, math.prod(problem.operand.shape)
    if operand.device.type != "cpu" or problem.settings.solver != "cd":
        return None
    if type(operand) is SparseOperand:
        return _SparseSteps if rank <= _MOST_SPARSE_RANK else None
    small = is_small(sweep_work(operand.shape, None, rank), incomplete=bool(operand.missing))
    dense = isinstance(operand, DenseOperand)
    return _DenseSteps if dense and small and operand.budget.make_room(24 * cells) else None
