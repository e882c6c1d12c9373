from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import FLAT, SHRINKAGE, STEPS_EACH, Duals, SetMatrices
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.lanes import WIDTH, if_greater, larger, load, store, zeros
from warpfit.runtime.cpu.threads import for_each, in_pieces
from warpfit.runtime.slabs import slabs

_COLUMNS_A_PIECE = 1 << 12
_CELL_COST = 32  # of a set's matrix, as it is used on average, in multiplications
# The rows of a set's state. The last is for a choice among lanes.
_BETA, _GRADIENT, _LOW, _HIGH, _DIAGONAL, _NUMBER, _SPARE = range(7)
_STACKED = np.zeros((0, 0), np.int64)


@inner()
def _best(state: Any, values: Any, numbers: Any) -> tuple[float, int]:
    store(state, (_SPARE, 0), values)
    store(state, (_SPARE, WIDTH), numbers)
    lane = 0
    for other in range(1, WIDTH):
        lane = other if state[_SPARE, other] > state[_SPARE, lane] else lane
    return state[_SPARE, lane], int(state[_SPARE, WIDTH + lane])


@inner()
def _update(state: Any, matrix: Any, i: int, j: int, move: float) -> tuple[float, int, float]:
    """The gradients after a step. Returns the highest that may rise, which it is, and the gap."""
    chosen = zeros(state)
    top = bottom = chosen - np.inf
    for k in range(0, state.shape[1], WIDTH):
        gradient, beta = load(state, (_GRADIENT, k)), load(state, (_BETA, k))
        if move:
            gradient -= move * (load(matrix, (i, k)) - load(matrix, (j, k)))
            store(state, (_GRADIENT, k), gradient)
        rising = if_greater(load(state, (_HIGH, k)), beta, gradient, -np.inf)
        chosen, top = (
            if_greater(rising, top, load(state, (_NUMBER, k)), chosen),
            larger(rising, top),
        )
        bottom = larger(if_greater(beta, load(state, (_LOW, k)), 0 - gradient, -np.inf), bottom)
    highest, i = _best(state, top, chosen)
    return highest, i, highest + _best(state, bottom, chosen)[0]


@inner()
def _partner(state: Any, matrix: Any, i: int, top: float) -> int:
    """The variable that gains most by falling as i rises."""
    chosen = zeros(state)
    best = chosen - 1
    for k in range(0, state.shape[1], WIDTH):
        curvature = state[_DIAGONAL, i] + load(state, (_DIAGONAL, k)) - 2 * load(matrix, (i, k))
        slope = top - load(state, (_GRADIENT, k))
        gain = if_greater(slope, 0, slope * slope / if_greater(curvature, 0, curvature, FLAT), -1)
        gain = if_greater(load(state, (_BETA, k)), load(state, (_LOW, k)), gain, -1)
        chosen, best = if_greater(gain, best, load(state, (_NUMBER, k)), chosen), larger(gain, best)
    return _best(state, best, chosen)[1]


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
    beta, low, high, is_there = (
        state[_BETA],
        state[_LOW],
        state[_HIGH],
        np.zeros(len(matrix), np.bool_),
    )
    top, i, gap = _update(state, matrix, np.int64(0), np.int64(0), 0.0)
    tol, step = max(tol, shrinkage * gap), 0
    while step < most and gap >= tol:
        _gather(source, matrix, is_there, i)
        j = _partner(state, matrix, i, top)
        _gather(source, matrix, is_there, j)
        curvature = state[_DIAGONAL, i] + state[_DIAGONAL, j] - 2 * matrix[i, j]
        rise, fall = high[i] - beta[i], beta[j] - low[j]
        move = min((top - state[_GRADIENT, j]) / (curvature if curvature > 0 else FLAT), rise, fall)
        beta[i] = high[i] if move == rise else beta[i] + move
        beta[j] = low[j] if move == fall else beta[j] - move
        top, i, gap = _update(state, matrix, i, j, move)
        step += 1
    return step


@compiled()
def _solve_each(
    duals: Any, sets: Any, matrices: Any, limits: Any, out: Any, first: int, stop: int
) -> None:
    (_, beta, gradient, low, high, steps), (cells, all_rows, all_columns) = duals, matrices
    (tol, most_steps), size = limits, sets.shape[1]
    width, is_whole = max(size + -size % WIDTH, 2 * WIDTH), size == beta.shape[1]
    state, matrix = np.zeros((_SPARE + 1, width)), np.empty((size, width))
    rows, columns = np.empty(size, np.int64), np.empty(size, np.int64)
    for p in range(first, stop):
        for k, place in enumerate(sets[p]):
            rows[k] = all_rows[p, k] if len(all_rows) else p * size + k
            columns[k] = all_columns[p, k] if len(all_rows) else k
            state[_BETA, k], state[_GRADIENT, k] = beta[p, place], gradient[p, place]
            state[_LOW, k], state[_HIGH, k] = low[p, place], high[p, place]
            state[_DIAGONAL, k], state[_NUMBER, k] = cells[rows[k], columns[k]], k
        most, shrinkage = (
            min(STEPS_EACH * size, most_steps - steps[p]),
            0.0 if is_whole else SHRINKAGE,
        )
        steps[p] += _solve((cells, rows, columns), state, matrix, tol, shrinkage, most)
        for k, place in enumerate(sets[p]):
            out[p, k], beta[p, place] = state[_BETA, k] - beta[p, place], state[_BETA, k]
            if is_whole:
                gradient[p, place] = state[_GRADIENT, k]


def _spans(count: int, step: int) -> list[slice]:
    return [span for (span,) in slabs([count], max(step, 1))]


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
