"""Jacobi's method as in `jacobi.cu`, with the pairs in cyclic order.

`work[j]` is column j of w = a v, and then that of v.
"""

from typing import Any

import numpy as np

from warpfit.ops.small_linalg.jobs import MOST_SWEEPS
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.lanes import (
    WIDTH,
    absolute,
    exponent,
    if_greater,
    larger,
    load,
    root,
    store,
    times_power_of_two,
    total,
    zeros,
)

_inner = inner()
_NOISE = 2.0**-52  # once the largest cell is about 1
_NEGLIGIBLE = _NOISE**2  # a column of w this short is not rotated, and gives no singular vector


@_inner
def _aligned(rows: int, columns: int) -> Any:
    """A vector that straddles two cache lines takes twice as long."""
    room = np.zeros((rows * columns + 1) * WIDTH)
    first = -np.int64(room.ctypes.data // 8) % WIDTH
    return room[first : first + rows * columns * WIDTH].reshape(rows, columns, WIDTH)


@_inner
def _copy(stack: Any, first: int, stop: int, work: Any, skipped: int, inwards: bool) -> None:
    """Between a stack's matrices and the lanes. Those past `stop` repeat the last matrix."""
    cells, shape, strides = stack
    for lane in range(WIDTH):
        outer, last = divmod(min(first + lane, stop - 1), shape[2])
        start = outer // shape[1] * strides[0] + outer % shape[1] * strides[1] + last * strides[2]
        for i in range(shape[3]):
            for j in range(shape[4]):
                place = np.uint64(start + i * strides[3] + j * strides[4])
                if inwards:
                    work[i, np.uint64(skipped + j), lane] = cells[place]
                else:
                    cells[place] = work[i, np.uint64(skipped + j), lane]


@_inner
def _dot(work: Any, p: int, p_first: int, q: int, q_first: int, length: int) -> Any:
    result = zeros(work)
    for i in range(length):
        result += load(work, (p, p_first + i, 0)) * load(work, (q, q_first + i, 0))
    return result


@_inner
def _begin(work: Any, m: int, symmetric: bool) -> tuple[Any, Any]:
    """Scale w, and make v the identity. It returns the exponent, and NaN if w is not finite."""
    n, largest, invalid = len(work), zeros(work), zeros(work)
    for j in range(n):
        for i in range(m):
            cell = load(work, (i, j, 0) if symmetric and i < j else (j, i, 0))
            store(work, (j, i, 0), cell)
            largest, invalid = larger(largest, absolute(cell)), invalid + cell * 0
    power = exponent(largest)
    for j in range(n):
        for i in range(m):
            cell = times_power_of_two(load(work, (j, i, 0)), 0 - power)
            store(work, (j, i, 0), if_greater(1, invalid, cell, 0))
        for i in range(n):
            store(work, (j, m + i, 0), (i == j) * 1.0)
    return power, invalid


@_inner
def _sweep(work: Any, m: int, symmetric: bool, epsilon: float, running: Any) -> Any:
    """1 in the lanes that need another."""
    n, unsettled = len(work), zeros(work)
    for gap_of_pair in range(1, n):  # neighbours in this order are mostly independent
        for p in range(n - gap_of_pair):
            q, left = p + gap_of_pair, m if symmetric else 0
            alpha, beta, gamma = zeros(work), zeros(work), zeros(work)
            for i in range(m):
                w_p, w_q = load(work, (p, i, 0)), load(work, (q, i, 0))
                x_p, x_q = load(work, (p, left + i, 0)), load(work, (q, left + i, 0))
                alpha, beta = alpha + x_p * w_p, beta + x_q * w_q
                gamma += x_p * w_q + x_q * w_p
            gamma, gap = gamma * 0.5, (beta - alpha) * 0.5
            if symmetric:
                size, turns = larger(larger(alpha * alpha, beta * beta), _NOISE**2), running
            else:
                size, shorter = alpha * beta, if_greater(alpha, beta, beta, alpha)
                turns = if_greater(shorter, _NEGLIGIBLE**2, running, 0)
            square = gamma * gamma
            turns = if_greater(square, epsilon**2 * size, turns, 0)
            if total(turns) == 0:
                continue
            side = absolute(gap) + root(gap * gap + square)
            shear = if_greater(0, gap, 0 - gamma, gamma) / (side + root(side * side + square))
            shear = if_greater(turns, 0, shear, 0)
            sine = 2 * shear / (1 + shear * shear)
            for i in range(m + n):
                x, y = load(work, (p, i, 0)), load(work, (q, i, 0))
                x -= shear * y
                y += sine * x
                store(work, (p, i, 0), x - shear * y)
                store(work, (q, i, 0), y)
            is_large = if_greater(larger(sine * sine * size, square), epsilon / n * size, turns, 0)
            unsettled = larger(unsettled, is_large)
    return unsettled


@_inner
def _normalise(work: Any, m: int, symmetric: bool, keys: Any) -> None:
    """`keys` get the eigenvalues, or the singular values with a minus sign."""
    n = len(work)
    for j in range(n):
        v_square, w_length = _dot(work, j, m, j, m, n), root(_dot(work, j, 0, j, 0, m))
        v_length = root(v_square)
        key = _dot(work, j, m, j, 0, m) / v_square if symmetric else 0 - w_length / v_length
        store(keys, (0, j, 0), key)
        for i in range(m if symmetric else 0, m + n):
            store(work, (j, i, 0), load(work, (j, i, 0)) / (w_length if i < m else v_length))


@_inner
def _sort(work: Any, first_row: int, keys: Any) -> None:
    """By exchanges of neighbours, so that ties keep their order."""
    for last in range(len(work) - 1, 0, -1):
        for j in range(last):
            low, high = load(keys, (0, j, 0)), load(keys, (0, j + 1, 0))
            store(keys, (0, j, 0), if_greater(low, high, high, low))
            store(keys, (0, j + 1, 0), if_greater(low, high, low, high))
            for i in range(first_row, work.shape[1]):
                x, y = load(work, (j, i, 0)), load(work, (j + 1, i, 0))
                store(work, (j, i, 0), if_greater(low, high, y, x))
                store(work, (j + 1, i, 0), if_greater(low, high, x, y))


@_inner
def _complete(work: Any, m: int, j: int, lane: int) -> None:
    """Column j of u, from the axis that the earlier ones cover least."""
    axis, least, square = 0, 2.0, 0.0
    for i in range(m):
        covered, work[j, i, lane] = 0.0, 0
        for k in range(j):
            covered += work[k, i, lane] ** 2
        if covered < least:
            axis, least = i, covered
    work[j, axis, lane] = 1
    for k in range(2 * j):  # Gram-Schmidt, twice
        overlap = 0.0
        for i in range(m):
            overlap += work[k % j, i, lane] * work[j, i, lane]
        for i in range(m):
            work[j, i, lane] -= overlap * work[k % j, i, lane]
    for i in range(m):
        square += work[j, i, lane] ** 2
    for i in range(m):
        work[j, i, lane] /= np.sqrt(square)


@compiled()
def diagonalise(
    a: Any, values: Any, u: Any, v: Any, symmetric: bool, epsilon: float, start: int, stop: int
) -> int:
    """a, u and v come transposed, so that their columns are lines of `work`, and m ≥ n. It returns
    the first matrix that is not finite, or `stop`. A stack is a buffer, and the sizes and strides
    of three batch axes, its rows and its columns.
    """
    n, m, first_failure = a[1][3], a[1][4], stop
    zero, yes, no = np.int64(0), np.bool_(True), np.bool_(False)  # literals would each compile
    work, keys = _aligned(n, m + n), _aligned(1, n)
    for first in range(start, stop, WIDTH):
        _copy(a, first, stop, work, zero, yes)
        power, invalid = _begin(work, m, symmetric)
        running = zeros(work) + 1
        for _ in range(MOST_SWEEPS):
            running = _sweep(work, m, symmetric, epsilon, running)
            if total(running) == 0:
                break
        _normalise(work, m, symmetric, keys)
        _sort(work, m if symmetric else 0, keys)
        for j in range(n):
            for lane in range(0 if symmetric else WIDTH):
                if -keys[0, j, lane] <= 2 * _NEGLIGIBLE:
                    _complete(work, m, j, lane)
            key = load(keys, (0, j, 0))
            value = times_power_of_two(key if symmetric else absolute(key), power)
            store(keys, (0, j, 0), value + invalid)
        for lane in range(WIDTH):
            if np.isnan(keys[0, 0, lane]):
                work[:, :, lane] = np.nan
                first_failure = min(first_failure, first + lane)
        _copy(values, first, stop, keys, zero, no)
        _copy(v, first, stop, work, m, no)
        if not symmetric:
            _copy(u, first, stop, work, zero, no)
    return first_failure
