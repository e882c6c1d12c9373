from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import SHRINKAGE, STEPS_EACH, Duals, SetMatrices
from warpfit.ops.smo.steps import BETA, GRADIENT, new_state, partner, step, take_up, update
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.threads import for_each, in_pieces
from warpfit.runtime.slabs import slabs

_COLUMNS_A_PIECE = 1 << 12
_CELL_COST = 32  # of a set's matrix, as it is used on average, in multiplications
_STACKED = np.zeros((0, 0), np.int64)


@inner()
def _gather(source: Any, matrix: Any, is_there: Any, i: int) -> None:
    """Row i of the set's matrix, when it is first needed."""
    if not is_there[i]:
        cells, rows, columns = source
        for k in range(len(columns)):
            matrix[i, k] = cells[rows[i], np.uint64(columns[k])]
        for k in range(len(columns), matrix.shape[1]):
            matrix[i, k] = 0
        is_there[i] = True


@inner()
def _solve(source: Any, state: Any, matrix: Any, tol: float, shrinkage: float, most: int) -> int:
    is_there, made = np.zeros(len(matrix), np.bool_), 0
    top, i, gap = update(state, matrix[0], matrix[0], 0.0)
    tol = max(tol, shrinkage * gap)
    while made < most and gap >= tol:
        _gather(source, matrix, is_there, i)
        j = partner(state, matrix[i], i, top)
        _gather(source, matrix, is_there, j)
        top, i, gap = step(state, i, j, matrix[i], matrix[j])
        made += 1
    return made


@compiled()
def _solve_each(
    duals: Any, sets: Any, matrices: Any, limits: Any, out: Any, first: int, stop: int
) -> None:
    (_, beta, gradient, low, high, steps), (cells, all_rows, all_columns) = duals, matrices
    (tol, most_steps), size = limits, sets.shape[1]
    state, is_whole = new_state(size), size == beta.shape[1]
    matrix = np.empty((size, state.shape[1]))
    rows, columns = np.empty(size, np.int64), np.empty(size, np.int64)
    for p in range(first, stop):
        for k, place in enumerate(sets[p]):
            rows[k] = all_rows[p, k] if len(all_rows) else p * size + k
            columns[k] = all_columns[p, k] if len(all_rows) else k
            take_up(state, k, (beta, gradient, low, high), p, place, cells[rows[k], columns[k]])
        most = min(STEPS_EACH * size, most_steps - steps[p])
        shrinkage = 0.0 if is_whole else SHRINKAGE
        steps[p] += _solve((cells, rows, columns), state, matrix, tol, shrinkage, most)
        for k, place in enumerate(sets[p]):
            out[p, k], beta[p, place] = state[BETA, k] - beta[p, place], state[BETA, k]
            if is_whole:
                gradient[p, place] = state[GRADIENT, k]


def _spans(count: int, length: int) -> list[slice]:
    return [span for (span,) in slabs([count], max(length, 1))]


def solve_sets(
    duals: Duals, sets: Tensor, matrices: SetMatrices, tol: float, most_steps: int
) -> Tensor:
    changes, arrays = np.empty(sets.shape), tuple(part.numpy() for part in duals)
    source = tuple(_STACKED if part is None else part.numpy() for part in matrices)
    arguments = arrays, sets.numpy(), source, (tol, most_steps), changes
    in_pieces(
        lambda *span: _solve_each(*arguments, *span), len(sets), _CELL_COST * sets.shape[1] ** 2
    )
    return torch.from_numpy(changes)


@compiled("contract")
def _subtract_run(run: Any, rows: Any, first: int, slots: Any, changes: Any) -> None:
    """Four rows at a time, which hides the memory's latency."""
    whole = len(slots) // 4 * 4
    for i in range(0, whole, 4):
        a, b = rows[slots[i], first:], rows[slots[i + 1], first:]
        c, d = rows[slots[i + 2], first:], rows[slots[i + 3], first:]
        p, q, r, s = changes[i], changes[i + 1], changes[i + 2], changes[i + 3]
        for k in range(len(run)):
            run[k] -= p * a[k] + q * b[k] + r * c[k] + s * d[k]
    for i in range(whole, len(slots)):
        a, p = rows[slots[i], first:], changes[i]
        for k in range(len(run)):
            run[k] -= p * a[k]


@compiled()
def _subtract(arrays: Any, rows: Any, start: int, stop: int) -> None:
    """Members come in a few runs of neighbouring samples, which vectorise."""
    gradients, members, slots, changes = arrays
    for p in range(len(gradients)):
        held, first, samples = slots[p] >= 0, start, members[p]
        places, amounts = slots[p][held], changes[p][held]
        for end in range(start + 1, stop + 1):
            if end == stop or samples[end] != samples[end - 1] + 1:
                _subtract_run(gradients[p, first:end], rows, samples[first], places, amounts)
                first = end


def update_gradients(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    arrays = [part.numpy() for part in (duals.gradient, duals.members, slots, changes)]
    problems, length = duals.gradient.shape

    def work(piece: tuple[slice, slice]) -> None:
        some, columns = piece
        _subtract(tuple(a[some] for a in arrays), rows.numpy(), *columns.indices(length)[:2])

    pieces = product(_spans(problems, _COLUMNS_A_PIECE // length), _spans(length, _COLUMNS_A_PIECE))
    for_each(work, pieces, torch.get_num_threads())
