"""Gaussian elimination of [a | b]. `signs` is None for real matrices, which drops its branches."""

import math
from typing import Any

import numpy as np

from warpfit.ops.small_linalg.cpu.stacks import aligned_work, gather, scatter
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.lanes import (
    WIDTH,
    absolute,
    exchanged,
    exponent,
    firsts,
    if_greater,
    larger,
    load,
    root,
    seconds,
    store,
    times_power_of_two,
    zeros,
)

_inner = inner()
_NOISE = 2.0**-51  # a difference this much smaller than its terms is taken for zero
_LEAST = 5e-324  # above zero
_FAILED, _MANTISSA, _EXPONENT = range(3)  # of the determinant, in `state`


@_inner
def _magnitude(x: Any, signs: Any) -> Any:
    if signs is None:
        return absolute(x)
    return absolute(x) / 2 + absolute(exchanged(x)) / 2


@_inner
def _times(x: Any, y: Any, signs: Any) -> Any:
    if signs is None:
        return x * y
    return firsts(x) * y - seconds(x) * load(signs, (0,)) * exchanged(y)


@_inner
def _conjugate(x: Any, signs: Any) -> Any:
    if signs is None:
        return x
    return x * load(signs, (0,))


@_inner
def _real_part(x: Any, signs: Any) -> Any:
    """In both lanes of a complex number."""
    if signs is None:
        return x
    return firsts(x)


@_inner
def _as_number(real: Any, signs: Any) -> Any:
    if signs is None:
        return real
    return if_greater(load(signs, (0,)), 0, real, 0)


@_inner
def _divide(x: Any, y: Any, signs: Any) -> Any:
    if signs is None:
        return x / y
    power = 0 - exponent(_magnitude(y, signs))
    x, y = times_power_of_two(x, power), times_power_of_two(y, power)
    return _times(_conjugate(y, signs), x, signs) / (y * y + exchanged(y * y))


@_inner
def _less_product(cell: Any, x: Any, y: Any, signs: Any) -> Any:
    """With no noise where a singular matrix, such as [[1, 2], [3, 6]], should cancel to zero."""
    left = cell - _times(x, y, signs)
    return if_greater(_NOISE * _magnitude(cell, signs), _magnitude(left, signs), 0, left)


@_inner
def _raise_pivot(work: Any, k: int, state: Any, signs: Any) -> None:
    """Row k trades places with each later row whose cell in column k is larger."""
    for i in range(k + 1, len(work)):
        own = _magnitude(load(work, (k, k, 0)), signs)
        other = _magnitude(load(work, (i, k, 0)), signs)
        for j in range(k, work.shape[1]):
            upper, lower = load(work, (k, j, 0)), load(work, (i, j, 0))
            store(work, (k, j, 0), if_greater(other, own, lower, upper))
            store(work, (i, j, 0), if_greater(other, own, upper, lower))
        mantissa = load(state, (0, _MANTISSA, 0))
        store(state, (0, _MANTISSA, 0), if_greater(other, own, 0 - mantissa, mantissa))


@_inner
def _factor(work: Any, positive: bool, state: Any, signs: Any) -> None:
    """Make the upper triangle that of U. For a `positive` matrix, only the lower one is read."""
    n, failed = len(work), zeros(work)
    store(state, (0, _MANTISSA, 0), _as_number(failed + 1, signs))
    for k in range(n):
        if positive:
            size = _real_part(load(work, (k, k, 0)), signs)
            store(work, (k, k, 0), _as_number(size, signs))
            for j in range(k + 1, n):
                store(work, (k, j, 0), _conjugate(load(work, (j, k, 0)), signs))
        else:
            _raise_pivot(work, k, state, signs)
            size = _magnitude(load(work, (k, k, 0)), signs)
        pivot, failed = load(work, (k, k, 0)), if_greater(_LEAST, size, 1, failed)
        for i in range(k + 1, n):
            multiplier = _divide(load(work, (i, k, 0)), pivot, signs)
            for j in range(k + 1, i + 1 if positive else n):
                cell, above = load(work, (i, j, 0)), load(work, (k, j, 0))
                store(work, (i, j, 0), _less_product(cell, multiplier, above, signs))
            for j in range(n, work.shape[1]):
                term = _times(multiplier, load(work, (k, j, 0)), signs)
                store(work, (i, j, 0), load(work, (i, j, 0)) - term)
    store(state, (0, _FAILED, 0), failed)


@_inner
def _substitute(work: Any, signs: Any) -> None:
    n = len(work)
    for i in range(n - 1, -1, -1):
        for j in range(n, work.shape[1]):
            rest = load(work, (i, j, 0))
            for k in range(i + 1, n):
                rest -= _times(load(work, (i, k, 0)), load(work, (k, j, 0)), signs)
            store(work, (i, j, 0), _divide(rest, load(work, (i, i, 0)), signs))


@_inner
def _scale_columns(work: Any, signs: Any) -> None:
    """Into the Cholesky factor."""
    for k in range(len(work)):
        diagonal = root(_real_part(load(work, (k, k, 0)), signs))
        store(work, (k, k, 0), _as_number(diagonal, signs))
        for i in range(k + 1, len(work)):
            store(work, (i, k, 0), load(work, (i, k, 0)) / diagonal)
            store(work, (k, i, 0), 0)


@_inner
def _determinant(work: Any, state: Any, takes_logarithm: bool, signs: Any) -> None:
    """Its exponent is kept apart, so that it never overflows on the way."""
    mantissa, powers = load(state, (0, _MANTISSA, 0)), zeros(work)
    for k in range(len(work)):
        pivot = load(work, (k, k, 0))
        # Two steps, since a pivot under the normal range is still small after one.
        for _ in range(2):
            power = larger(exponent(_magnitude(pivot, signs)), -1000)
            pivot, powers = times_power_of_two(pivot, 0 - power), powers + power
        mantissa = _times(mantissa, pivot, signs)
    failed = load(state, (0, _FAILED, 0))
    if takes_logarithm:
        size = root(_real_part(_times(mantissa, _conjugate(mantissa, signs), signs), signs))
        store(state, (0, _MANTISSA, 0), if_greater(failed, 0, 0, size))
        store(state, (0, _EXPONENT, 0), if_greater(failed, 0, 0, powers))
        mantissa /= size
    else:
        mantissa = times_power_of_two(mantissa, powers)
    store(work, (0, 0, 0), if_greater(failed, 0, 0, mantissa))


@compiled()
def eliminate(
    a: Any,
    b: Any,
    x: Any,
    logarithms: Any,
    columns: int,
    positive: bool,
    inverts: bool,
    signs: Any,
    start: int,
    stop: int,
) -> int:
    """With `columns`, x is a solution. Otherwise it is a Cholesky factor or a determinant, or only
    its sign if there are `logarithms`. It returns the first matrix that failed, or −1.
    """
    n, parts, first_failure = a[1][3], a[3], -1
    work, state = aligned_work(n, n + columns), aligned_work(1, 3)
    for first in range(start, stop, WIDTH // parts):
        live = min(WIDTH // parts, stop - first)
        gather(a, first, stop, work, np.int64(0))
        if inverts:
            for i in range(n):
                for j in range(n):
                    store(work, (i, n + j, 0), _as_number(zeros(work) + (i == j) * 1.0, signs))
        elif columns:
            gather(b, first, stop, work, n)
        _factor(work, positive, state, signs)
        if columns:
            _substitute(work, signs)
        elif positive:
            _scale_columns(work, signs)
        else:
            _determinant(work, state, len(logarithms) > 0, signs)
            for matrix in range(live if len(logarithms) else 0):
                size, power = (
                    state[0, _MANTISSA, matrix * parts],
                    state[0, _EXPONENT, matrix * parts],
                )
                logarithms[first + matrix] = math.log(size) + power * math.log(2)
        for lane in range(live * parts if columns or positive else 0):
            if state[0, _FAILED, lane]:
                work[:, :, lane] = np.nan
                first_failure = first + lane // parts if first_failure < 0 else first_failure
        scatter(work, n if columns else 0, x, first, stop)
    return first_failure
