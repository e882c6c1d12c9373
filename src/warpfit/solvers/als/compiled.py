"""Sweeps of a small fit on a CPU: one compiled call for each model, on threads."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from warpfit.data.inputs.work import is_small, sweep_work
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.masked import MaskedOperand
from warpfit.data.operands.protocols import MttkrpOperand
from warpfit.data.operands.sparse import SparseOperand, StoredOperand
from warpfit.ops.tiling import around
from warpfit.runtime.cpu.threads import for_each, threads_for
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import Sweeper
from warpfit.solvers.als.updates import BesidePenalty, Constrained, LeastSquares, Nonnegative

_KINDS = (DenseOperand, MaskedOperand, SparseOperand, StoredOperand)
_UPDATES = (LeastSquares, Nonnegative, BesidePenalty, Constrained)
_MOST_RANK = 32  # it solves a system for each row even where the rows could share one
# The most that PyTorch's shared passes gain on the loop. Its bounded updates are slower.
_MOST_SHARING, _MOST_BOUNDED_SHARING = 8, 3


def _work(operands: list[MttkrpOperand], rank: int, settings: Settings) -> int:
    """The loop reads the data for each model, where PyTorch's models would share complete cells."""
    first, turns = operands[0], 2 * len(operands) // torch.get_num_threads()
    most = (
        _MOST_BOUNDED_SHARING if settings.nonnegative or settings.is_constrained else _MOST_SHARING
    )
    sharing = min(1 + turns, most) if type(first) is DenseOperand else 1
    return sharing * sweep_work(first.shape, first.nnz, rank)


def applies(operands: list[MttkrpOperand], rank: int, settings: Settings) -> bool:
    first = operands[0]
    if not (first.device.type == "cpu" and type(first) in _KINDS and rank <= _MOST_RANK):
        return False
    numbers = math.prod(first.shape) if first.nnz is None else first.nnz * len(first.shape)
    return (
        all(type(update) in _UPDATES for update in settings.updates)
        and is_small(_work(operands, rank, settings), incomplete=bool(first.missing))
        and first.budget.make_room(24 * numbers * len({*operands}))
    )


def as_matrices(
    operand: MttkrpOperand, order: list[int], cut: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The cells, with zeros where they are missing, as a matrix whose rows are the modes before
    the cut; and its transpose.
    """
    if not isinstance(operand, DenseOperand):
        return None
    cells = operand.ttm_chain([None] * len(order)).numpy().transpose(order)
    matrix = np.array(cells, np.float64, order="C").reshape(math.prod(cells.shape[:cut]), -1)
    return matrix, matrix.T.copy()


def _sparse(
    operand: MttkrpOperand, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool] | None:
    """Each entry's columns among the factors, its value, and whether absent cells are missing."""
    if not isinstance(operand, SparseOperand):
        return None
    places = (operand.entries.indices.numpy().T + starts[:-1]).astype(np.uint32, order="C")
    return places, operand.entries.values.numpy().astype(np.float64), bool(operand.missing)


def _marks(operand: MttkrpOperand, others: list[list[int]]) -> tuple[np.ndarray, ...] | None:
    """All modes' `Marks`: the words, and `of_missing`, end to end; the `others`, with the marked
    ones first; and where each mode's words and slices begin, the words' shape, and how many modes
    are marked.
    """
    if not isinstance(operand, MaskedOperand):
        return None
    words: list[np.ndarray] = []
    of_missing: list[np.ndarray] = []
    ordered, extents = [], []
    for marks, modes in zip(operand.marks, others, strict=True):
        firsts = sum(map(len, words)), sum(map(len, of_missing))
        extents.append((*firsts, *marks.words.shape, len(marks.modes)))
        words.append(marks.arrays[0].ravel())
        of_missing.append(marks.arrays[1])
        ordered.append([*marks.modes, *(mode for mode in modes if mode not in marks.modes)])
    return np.concatenate(words), np.concatenate(of_missing), np.array(ordered), np.array(extents)


class LoopSweeper(Sweeper):
    """Each model has its loop, a function of `(model, controls, ridge, log)`."""

    def __init__(
        self, loops: list[Callable[..., None]], state: State, ridge: float, work: int
    ) -> None:
        self._loops, self._state, self._ridge, self._work = loops, state, float(ridge), work
        self._factors = [factor.numpy() for factor in state.factors]
        # Components that only pad a model to the others' rank are left out.
        used = np.any([factor.any(2) for factor in self._factors], 0)
        self._ranks = [1 + int(np.flatnonzero(row).max(initial=0)) for row in used]
        state.grams = None

    def run(self, controls: np.ndarray) -> np.ndarray:
        factors, weights = np.concatenate(self._factors, 2, dtype=np.float64), self._state.weights
        controls, all_weights = np.ascontiguousarray(controls.swapaxes(0, 1)), weights.numpy()
        log, first = np.zeros_like(controls), 0

        def work(m: int) -> None:
            model = factors[m, : self._ranks[m]], all_weights[m, : self._ranks[m]]
            self._loops[m](model, controls[m], self._ridge, log[m])

        running = [m for m, trace in enumerate(self._state.traces) if not trace.ended]
        for_each(work, running, threads_for(self._work * controls.shape[1] * len(running)))
        for factor in self._factors:
            factor[:] = factors[..., first : (first := first + factor.shape[2])]
        return log.swapaxes(0, 1)


def sweeper_for(operands: list[MttkrpOperand], state: State, settings: Settings) -> LoopSweeper:
    from warpfit.ops.small_fits.cp import sweeps

    shape, modes = operands[0].shape, settings.modes
    order = [*modes, *(mode for mode in range(len(shape)) if mode not in modes)]
    sizes, starts = [shape[mode] for mode in order], np.cumsum([0, *shape])
    cut = min(range(1, len(order)), key=lambda cut: sum(around(sizes, cut, cut)))
    others = [[other for other in order if other != mode] for mode in range(len(order))]
    bounded = np.array([settings.updates[mode].nonnegative for mode in modes])
    plan = starts, np.array(order), np.array(others), bounded, cut
    kinds, strengths, _ = map(np.array, zip(*(u.rule for u in settings.updates), strict=True))
    rules = (kinds, strengths) if settings.is_constrained else None
    cells = {
        data: (as_matrices(data, order, cut), _sparse(data, starts), _marks(data, others))
        for data in {*operands}
    }
    work = sweep_work(shape, operands[0].nnz, state.weights.shape[1])
    return LoopSweeper(
        [partial(sweeps, *cells[each], rules, plan) for each in operands],
        state,
        settings.ridge,
        work,
    )
