"""A Tucker sweep in float64. It follows `Hooi` and `Nonnegative` in solvers/tucker.

A tensor is a flat array beside its `shape`. `matrices` is a tuple with one for each mode, and an
empty one leaves its mode alone.
"""

from typing import Any

import numpy as np

from warpfit.ops.core_step.config import STEPS
from warpfit.ops.row_step.config import PASSES
from warpfit.ops.row_step.cpu import step_rows
from warpfit.ops.small_fits.products import FAST_MATH, dots, gram_of, multiply, transposed
from warpfit.runtime.cpu.jit import compiled, inner

_inner = inner(*FAST_MATH)


@_inner
def _around(x: Any, shape: Any, mode: int) -> Any:
    before = 1
    for earlier in range(mode):
        before *= shape[earlier]
    return x.reshape(before, shape[mode], -1)


@_inner
def _mode_product(x: Any, shape: Any, mode: int, matrix: Any) -> Any:
    """It changes `shape` to that of the result."""
    if not len(matrix):
        return x
    view, shape[mode] = _around(x, shape, mode), len(matrix)
    if view.shape[2] == 1:
        return dots(view.reshape(len(view), -1), matrix).reshape(-1)
    if len(view) == 1:
        return multiply(matrix, view[0]).reshape(-1)
    out = np.empty((len(view), len(matrix) * view.shape[2]))
    for b in range(len(view)):
        part = multiply(matrix, view[b]).reshape(-1)
        for i in range(len(part)):
            out[b, i] = part[i]
    return out.reshape(-1)


@_inner
def _mode_products(x: Any, shape: Any, matrices: Any, first: int, skipped: int) -> Any:
    for mode in range(first, len(shape)):
        if mode != skipped:
            x = _mode_product(x, shape, mode, matrices[mode])
    return x


@_inner
def _unfold(x: Any, shape: Any, mode: int) -> Any:
    view = _around(x, shape, mode)
    before, size, after = view.shape
    out = np.empty((size, before * after))
    for b in range(before):
        for i in range(size):
            for a in range(after):
                out[i, b * after + a] = view[b, i, a]
    return out


@_inner
def _assign(out: Any, values: Any) -> None:
    flat, source = out.reshape(-1), values.reshape(-1)
    for i in range(len(flat)):
        flat[i] = source[i]


@_inner
def _inner_product(left: Any, right: Any) -> float:
    return float(dots(left.reshape(1, -1), right.reshape(1, -1))[0, 0])


@_inner
def _reflect(rows: Any, first: int, normal: Any) -> None:
    """The rows from `first` on, in the plane whose `normal` has length 1 or 0."""
    for r in range(first, len(rows)):
        along = 2 * _inner_product(rows[r], normal)
        for i in range(len(normal)):
            rows[r, i] -= along * normal[i]


@_inner
def _orthonormalise(rows: Any, out: Any) -> None:
    """By Householder reflections, whose normals take the place of `rows`."""
    for k in range(len(rows)):
        normal = rows[k]
        for i in range(len(normal)):
            normal[i], out[k, i] = normal[i] if i >= k else 0, i == k
        normal[k] += np.copysign(np.sqrt(_inner_product(normal, normal)), normal[k])
        square = _inner_product(normal, normal)
        for i in range(len(normal)):
            normal[i] *= 1 / np.sqrt(square) if square > 1e-290 else 0
        _reflect(rows, k + 1, normal)
    for k in range(len(rows) - 1, -1, -1):
        _reflect(out, k, rows[k])


@compiled(*FAST_MATH)
def hooi(
    cells: Any, shape: Any, factors: Any, core: Any, steps: int, scale: float
) -> tuple[float, float]:
    """The scaled squared norm that the sweep has gained, and that the core then has."""
    shape, gain = shape.copy(), 0.0
    for mode in range(len(shape)):  # `cells` are on the new bases of the modes before it
        basis = factors[mode]
        if len(basis):
            rest = shape.copy()
            chain = _unfold(_mode_products(cells, rest, factors, mode, mode), rest, mode)
            projected = multiply(basis, chain)
            gain -= _inner_product(projected, projected)
            for _ in range(steps):
                _orthonormalise(dots(projected, chain) * scale * scale, basis)
                projected = multiply(basis, chain)
            gain += _inner_product(projected, projected)
            cells = _mode_product(cells, shape, mode, basis)
    _assign(core, cells)
    return gain * scale * scale, _inner_product(core, core) * scale * scale


@_inner
def _solved(normal: Any, targets: Any, rows: Any, settings: Any) -> float:
    return float(step_rows(normal.reshape(1, len(normal), -1), targets, rows, settings, PASSES))


@_inner
def _step_factor(chain: Any, slices: Any, normal: Any, factor: Any, settings: Any) -> Any:
    """The gain, and a diagonal matrix of the lengths that the core must take over."""
    targets, rows, rank = dots(slices, chain), np.empty(factor.shape), len(factor)
    sizes, lengths = np.empty(rank), np.zeros((rank, rank))
    for r in range(rank):
        sizes[r] = np.sqrt(max(normal[r, r], 1e-290))
    for r in range(rank):
        for s in range(rank):
            normal[r, s] = normal[r, s] / sizes[r] / sizes[s]
        for i in range(rows.shape[1]):
            targets[r, i], rows[r, i] = targets[r, i] / sizes[r], factor[r, i] * sizes[r]
    gain = _solved(normal, targets, rows, settings)
    for r in range(rank):
        length = np.sqrt(_inner_product(rows[r], rows[r]))
        lengths[r, r] = length / sizes[r]
        for i in range(rows.shape[1] if length else 0):
            factor[r, i] = rows[r, i] / length
    return gain, lengths


@_inner
def _bounded_step(core: Any, ranks: Any, gradient: Any, grams: Any) -> Any:
    step, ahead, bound = np.zeros(len(core)), np.zeros(len(core)), 1.0
    for gram in grams:
        largest = 0.0
        for r in range(len(gram)):
            largest = max(largest, gram[r].sum())
        bound *= largest if len(gram) else 1
    for turn in range(STEPS):
        product = _mode_products(ahead, ranks, grams, np.int64(0), np.int64(-1))
        for i in range(len(core)):
            latest = max(ahead[i] + (gradient[i] - product[i]) / bound, -core[i])
            step[i], ahead[i] = latest, latest + turn / (turn + 3) * (latest - step[i])
    return step


@_inner
def _free_step(ranks: Any, gradient: Any, grams: Any, damping: float) -> Any:
    for mode in range(len(ranks)):
        inverse = gram = grams[mode]
        for _ in range(2 if len(gram) else 0):
            targets, inverse = inverse, np.zeros(gram.shape)
            _solved(gram, targets, inverse, (False, 0.0, 1.0, damping))
        gradient = _mode_product(gradient, ranks, mode, inverse)
    return gradient


@compiled(*FAST_MATH)
def nonnegative(
    cells: Any, shape: Any, model: Any, bounded: Any, relaxation: float, damping: float
) -> tuple[float, float]:
    """The squared error that the sweep has gained, and the squared norm that is then explained."""
    (factors, grams, core, ranks), shape, gain = model, shape.copy(), 0.0
    first, none = np.int64(0), np.int64(-1)
    for mode in range(len(shape)):
        factor = factors[mode]
        if len(factor):
            rest, slices = shape.copy(), _unfold(core, ranks, mode)
            chain = _unfold(_mode_products(cells, rest, factors, mode, mode), rest, mode)
            normal = dots(
                _unfold(_mode_products(core, ranks, grams, first, mode), ranks, mode), slices
            )
            settings = (bounded[mode], 0.0, relaxation, damping)
            own_gain, lengths = _step_factor(chain, slices, normal, factor, settings)
            gain += own_gain
            _assign(core, _mode_product(core, ranks, mode, lengths))
            _assign(grams[mode], gram_of(factor))
            cells = _mode_product(cells, shape, mode, factor)

    fitted, gradient = _mode_products(core, ranks, grams, first, none), np.empty(len(core))
    for i in range(len(core)):
        gradient[i] = cells[i] - fitted[i]
    explained = _inner_product(core, cells) + _inner_product(core, gradient)
    if bounded.all():
        step = _bounded_step(core, ranks, gradient, grams)
    else:
        step = _free_step(ranks, gradient, grams, damping)
    curved = _inner_product(step, _mode_products(step, ranks, grams, first, none))
    own_gain = max(2 * _inner_product(step, gradient) - curved, 0.0)
    for i in range(len(core) if own_gain else 0):
        core[i] += step[i]
    return gain + own_gain, explained + own_gain


@compiled(*FAST_MATH)
def refill(cells: Any, observed: Any, factors: Any, core: Any, ranks: Any) -> float:
    """Put the model in the missing cells, and return its squared error in the others."""
    shape, squares = ranks.copy(), 0.0
    for mode in range(len(shape) - 1, -1, -1):  # so that the largest product has long rows
        if len(factors[mode]):
            core = _mode_product(core, shape, mode, transposed(factors[mode]))
    for i in range(len(cells)):
        cells[i] = cells[i] if observed[i] else core[i]
        squares += (cells[i] - core[i]) ** 2
    return squares
