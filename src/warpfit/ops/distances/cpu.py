"""Products of a panel of points, one in each lane of two registers, with four others at a time.

So a result does not depend on its row's place, and the search needs no sum across lanes.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.distances.points import LOOP_KINDS, NOISE, Function, Points
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.lanes import REGISTER_BYTES, decay, if_greater, load_register, store, zeros
from warpfit.runtime.cpu.threads import CELL_COST, in_pieces

_SQUARED, _RBF, _POLY = range(len(LOOP_KINDS))
_OVERHEAD = 16  # of packing a cell or finishing a result, in multiplications


@compiled("contract", "reassoc")
def fill_norms(x: Any, out: Any, first: int, stop: int) -> None:
    for i in range(first, stop):
        row, total = x[i], x.dtype.type(0)
        for k in range(len(row)):
            total += row[k] * row[k]
        out[i] = total


def norms(x: Tensor) -> Tensor:
    out = np.empty(len(cells := x.numpy()), cells.dtype)
    in_pieces(lambda *span: fill_norms(cells, out, *span), len(out), CELL_COST * cells.shape[1])
    return torch.from_numpy(out)


@inner()
def _panel(depth: int, like: Any) -> Any:
    """Zeros `(depth, two registers)`, on whole cache lines."""
    lanes = REGISTER_BYTES // like.itemsize
    cells = np.zeros((2 * depth + 1) * lanes, like.dtype)
    skipped = -np.int64(cells.ctypes.data) % REGISTER_BYTES // like.itemsize
    return cells[skipped : skipped + 2 * depth * lanes].reshape(depth, 2 * lanes)


@inner()
def _pack(x: Any, first: int, count: int, panel: Any) -> None:
    """Four rows at once, which makes better use of each line of the panel."""
    for lane in range(0, count, 4):
        top, last = first + lane, first + count - 1
        a, b, c, d = x[top], x[min(top + 1, last)], x[min(top + 2, last)], x[min(top + 3, last)]
        for k in range(len(a)):
            panel[k, lane], panel[k, lane + 1] = a[k], b[k]
            panel[k, lane + 2], panel[k, lane + 3] = c[k], d[k]


@inner()
def _products(panel: Any, y: Any, i: int, j: int, m: int, n: int) -> Any:
    """With those four rows of `y`: a pair of registers for each."""
    half = panel.shape[1] // 2
    a = b = c = d = e = f = g = h = zeros(load_register(panel, (0, 0)))
    for k in range(y.shape[1]):
        left, right = load_register(panel, (k, 0)), load_register(panel, (k, half))
        a, b = a + left * y[i, k], b + right * y[i, k]
        c, d = c + left * y[j, k], d + right * y[j, k]
        e, f = e + left * y[m, k], f + right * y[m, k]
        g, h = g + left * y[n, k], h + right * y[n, k]
    return (a, b), (c, d), (e, f), (g, h)


@inner()
def _better(best: Any, score: Any, label: int) -> Any:
    return if_greater(best[0], score, score, best[0]), if_greater(best[0], score, label, best[1])


@compiled()
def search(x: Any, y: Any, norms: Any, labels: Any, first: int, stop: int) -> None:
    """Labels are counted in floats, so that they share the scores' lanes."""
    panel, last = _panel(x.shape[1], x), len(y) - 1
    half, nothing = panel.shape[1] // 2, zeros(load_register(panel, (0, 0)))
    for top in range(first, stop, 2 * half):
        count = min(2 * half, stop - top)
        _pack(x, top, count, panel)
        left = right = (nothing + np.inf, nothing)
        for j in range(0, len(y), 4):
            rows = j, min(j + 1, last), min(j + 2, last), min(j + 3, last)
            products = _products(panel, y, *rows)
            for i in range(4):
                left = _better(left, norms[rows[i]] - 2 * products[i][0], rows[i])
                right = _better(right, norms[rows[i]] - 2 * products[i][1], rows[i])
        store(panel, (0, 0), left[1])
        store(panel, (0, half), right[1])
        for lane in range(count):
            labels[top + lane] = panel[0, lane]


def nearest(x: Points, y: Points) -> Tensor:
    labels = np.empty(len(x), np.int32)
    arrays = x.values.numpy(), y.values.numpy(), y.norms.numpy(), labels
    in_pieces(lambda *span: search(*arrays, *span), len(x), _cost(x, len(y)))
    return torch.from_numpy(labels)


def _cost(packed: Points, others: int) -> int:
    return (packed.values.shape[1] + _OVERHEAD) * (others + _OVERHEAD)


@inner()
def apply_formula(products: Any, own: float, norms: Any, gamma: Any, formula: Any) -> Any:
    kind, noise, offset, degree = formula
    if kind == _POLY:
        base, value = gamma * products + offset, zeros(products) + 1
        for _ in range(degree):
            value = value * base
        return value
    squares = norms - 2 * products + own
    squares = if_greater(noise * own, squares, 0, squares)
    return squares if kind == _SQUARED else decay(gamma * squares)


@compiled()
def _fill(chosen: Any, others: Any, formula: Any, out: Any, first: int, stop: int) -> None:
    """The columns from `first` to `stop`."""
    (x, x_norms, rows, slots), (y, norms, gammas) = chosen, others
    panel, spare, last = _panel(y.shape[1], y), _panel(3, y), len(rows) - 1
    half = panel.shape[1] // 2
    for top in range(first, stop, 2 * half):
        count = min(2 * half, stop - top)
        _pack(y, top, count, panel)
        for lane in range(count):
            spare[0, lane], spare[1, lane] = norms[top + lane], gammas[top + lane]
        for j in range(0, len(rows), 4):
            four = rows[j], rows[min(j + 1, last)], rows[min(j + 2, last)], rows[min(j + 3, last)]
            products = _products(panel, x, *four)
            for i in range(min(4, len(rows) - j)):
                for side in range(2):
                    lane = side * half
                    theirs = load_register(spare, (0, lane)), load_register(spare, (1, lane))
                    values = apply_formula(products[i][side], x_norms[four[i]], *theirs, formula)
                    if count == 2 * half:
                        store(out, (slots[j + i], top + lane), values)
                    else:
                        store(spare, (2, lane), values)
                for lane in range(count % (2 * half)):
                    out[slots[j + i], top + lane] = spare[2, lane]


def formula_of(function: Function, dtype: torch.dtype) -> tuple[int, float, float, int]:
    offset, degree = (0.0, 0) if function.constants is None else function.constants.tolist()
    noise = NOISE * torch.finfo(dtype).eps if function.kind == "rbf" else 0.0
    return LOOP_KINDS.index(function.kind), noise, offset, int(degree)


def arrays_of(y: Points, function: Function) -> tuple[Any, Any, Any]:
    norms = y.norms.numpy()
    return y.values.numpy(), norms, norms if function.gamma is None else function.gamma.numpy()


def pairwise(
    x: Points, y: Points, function: Function, rows: Tensor | None, out: Tensor, slots: Tensor | None
) -> None:
    every = np.arange((x.norms if rows is None else rows).shape[0])
    places = (every if part is None else part.numpy() for part in (rows, slots))
    chosen = (x.values.numpy(), x.norms.numpy(), *places)
    arguments = chosen, arrays_of(y, function), formula_of(function, out.dtype), out.numpy()
    in_pieces(lambda *span: _fill(*arguments, *span), len(y), _cost(y, len(every)))


def among(x: Points, function: Function, sets: Tensor, out: Tensor) -> None:
    arrays, formula, size = arrays_of(x, function), formula_of(function, out.dtype), sets.shape[1]
    every, members, matrices = np.arange(size), sets.numpy(), out.numpy()

    def fill(first: int, stop: int) -> None:
        for rows, matrix in zip(members[first:stop], matrices[first:stop], strict=True):
            own = tuple(array[rows] for array in arrays)
            columns = partial(_fill, (*own[:2], every, every), own, formula, matrix)
            # Threads take a set each, or share a lone one.
            in_pieces(columns, size, _cost(x, size) if len(members) == 1 else 0)

    in_pieces(fill, len(members), size * _cost(x, size))
