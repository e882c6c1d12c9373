"""Gaussian elimination of [a | b], traced for each size. A value has a lane for each matrix."""

import math
from collections.abc import Callable
from typing import Any

from warpfit.ops.small_linalg.cpu.stacks import Stack
from warpfit.ops.small_linalg.jobs import DETERMINANTS, POSITIVE, Job
from warpfit.runtime.cpu.tracing import DOUBLES, Cells, Complex, Symbol, Trace, number_of

# A difference this much smaller than its terms is zero. The first step inherits no error.
_NOISE, _FIRST_NOISE = 2.0**-51, 2.0**-53
_LEAST = 5e-324  # above zero


def _divider(pivot: Any, is_narrow: bool) -> Callable[[Any], Any]:
    """Numbers that were float32 are far from the ends of the range, so their squares are safe."""
    if not isinstance(pivot, Complex):
        inverse = 1 / pivot
        return lambda x: x * inverse if is_narrow else x / pivot
    power = -pivot.size().exponent()
    pivot = pivot.scaled(power)
    inverse = pivot.conjugate() / (pivot * pivot.conjugate()).real
    return lambda x: x.scaled(power) * inverse


def _less(cell: Any, product: Any, noise: float) -> Any:
    """With no noise where a singular matrix, such as [[1, 2], [3, 6]], should cancel to zero."""
    left = cell - product
    return (noise * cell.size() > left.size()).choose(0, left)


class Elimination:
    def __init__(self, trace: Trace, job: Job, n: int, sides: int, parts: int, is_narrow: bool):
        self._trace, self._job, self._n, self._width = trace, job, n, n + sides
        self._parts, self._is_narrow, self._range = parts, is_narrow, trace.range
        self._work, self._failed, self._sign = (
            Cells(trace, n, n + sides),
            Cells(trace),
            Cells(trace),
        )

    def _number(self, real: Any) -> Any:
        return number_of([self._trace.symbol(x, DOUBLES) for x in (real, 0)][: self._parts])

    def _load(self, a: Stack, b: Stack) -> None:
        work, n = self._work, self._n
        for i, j, value in a.read():
            work[i, j] = value
        if self._job == "inv":
            for i in self._range(0, n):
                for j in self._range(n, 2 * n):
                    work[i, j] = self._number(0)
                work[i, n + i] = self._number(1)
        elif self._width > n:
            for i, j, value in b.read():
                work[i, n + j] = value
        self._sign[0, 0] = one = self._trace.symbol(1, DOUBLES)
        self._failed[0, 0] = one > 1

    def _raise_pivot(self, k: Any) -> None:
        """Row k trades places with each later row whose cell in column k is larger."""
        work, sign = self._work, self._sign
        for i in self._range(k + 1, self._n):
            swaps = work[i, k].size() > work[k, k].size()
            sign[0, 0] = swaps.choose(-sign[0, 0], sign[0, 0])
            for j in self._range(k, self._width):
                upper, lower = work[k, j], work[i, j]
                work[k, j], work[i, j] = swaps.choose(lower, upper), swaps.choose(upper, lower)

    def _eliminate(self, k: Any, noise: float) -> None:
        work, n, positive = self._work, self._n, self._job in POSITIVE
        if positive:
            work[k, k] = self._number(size := work[k, k].real)
            for j in self._range(k + 1, n):
                work[k, j] = work[j, k].conjugate()
        else:
            self._raise_pivot(k)
            size = work[k, k].size()
        self._failed[0, 0] |= self._trace.symbol(_LEAST, DOUBLES) > size
        divide = _divider(size if positive else work[k, k], self._is_narrow)
        for i in self._range(k + 1, n):
            multiplier = divide(work[i, k])
            for j in self._range(k + 1, i + 1 if positive else n):
                work[i, j] = _less(work[i, j], multiplier * work[k, j], noise)
            for j in self._range(n, self._width):
                work[i, j] -= multiplier * work[k, j]

    def _factor(self) -> None:
        """Make the upper triangle that of U. Of a positive matrix, only the lower one is read."""
        self._eliminate(0, _FIRST_NOISE if self._parts == 1 and not self._is_narrow else _NOISE)
        for k in self._range(1, self._n):
            self._eliminate(k, _NOISE)

    def _substitute(self) -> None:
        work, n = self._work, self._n
        for done in self._range(0, n):
            divide = _divider(work[(k := n - 1 - done), k], self._is_narrow)
            for j in self._range(n, self._width):
                work[k, j] = divide(work[k, j])
            for i in self._range(0, k):
                factor = work[i, k]
                for j in self._range(n, self._width):
                    work[i, j] -= factor * work[k, j]

    def _scale_columns(self) -> None:
        """Into the Cholesky factor."""
        work = self._work
        for k in self._range(0, self._n):
            root = work[k, k].real.apply("sqrt")
            work[k, k], divide = self._number(root), _divider(root, self._is_narrow)
            for i in self._range(k + 1, self._n):
                work[i, k], work[k, i] = divide(work[i, k]), self._number(0)

    def _write_determinant(self, values: Stack, logarithms: Stack) -> None:
        """Its exponent is kept apart, so that it never overflows on the way."""
        product, exponent, failed = Cells(self._trace), Cells(self._trace), self._failed[0, 0]
        product[0, 0], exponent[0, 0] = self._number(self._sign[0, 0]), self._number(0).real
        for k in self._range(0, self._n):
            pivot = self._work[k, k]
            for _ in range(1 if self._is_narrow else 2):  # one leaves a subnormal number small
                power = pivot.size().exponent()
                pivot, exponent[0, 0] = pivot.scaled(-power), exponent[0, 0] + power
            product[0, 0] *= pivot
        mantissa, power = product[0, 0], exponent[0, 0]
        if self._job == "det":
            values.write(lambda *_: failed.choose(0, mantissa.scaled(power)))
            return
        size = (mantissa * mantissa.conjugate()).real.apply("sqrt")
        values.write(lambda *_: failed.choose(0, mantissa / size))
        logarithm = size.apply("log") + power * math.log(2)
        logarithms.write(lambda *_: failed.choose(-math.inf, logarithm))

    def run(self, a: Stack, b: Stack, x: Stack, logarithms: Stack) -> Symbol | None:
        """It returns which matrices have failed, if any can."""
        self._load(a, b)
        self._factor()
        if self._job in DETERMINANTS:
            self._write_determinant(x, logarithms)
            return None
        if self._job == "cholesky":
            self._scale_columns()
            first = 0
        else:
            self._substitute()
            first = self._n
        failed, nan = self._failed[0, 0], complex(math.nan, math.nan)
        fill = nan if self._parts == 2 else nan.real
        x.write(lambda i, j: failed.choose(fill, self._work[i, first + j]))
        return failed
