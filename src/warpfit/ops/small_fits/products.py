"""Products with a few rows, as loops for other loops. All arrays are contiguous."""

from typing import Any

import numpy as np

from warpfit.runtime.cpu.jit import inner

FAST_MATH = ("contract", "reassoc", "nsz")
_inner = inner(*FAST_MATH)


@_inner
def multiply(rows: Any, x: Any) -> Any:
    """`rows @ x`. Eight terms at a time spare loads and stores of the result."""
    (depth, width), out = x.shape, np.empty((len(rows), x.shape[1]), x.dtype)
    for r in range(len(rows)):
        for j in range(width):
            out[r, j] = 0
    weights, last = np.empty(8, x.dtype), depth - 1
    for k in range(0, depth, 8):
        k1, k2, k3, k4 = min(k + 1, last), min(k + 2, last), min(k + 3, last), min(k + 4, last)
        k5, k6, k7 = min(k + 5, last), min(k + 6, last), min(k + 7, last)
        for r in range(len(rows)):
            for i in range(8):  # past the end, the last row of `x` counts for nothing
                weights[i] = rows[r, k + i] if k + i < depth else 0
            a, b, c, d = weights[0], weights[1], weights[2], weights[3]
            e, f, g, h = weights[4], weights[5], weights[6], weights[7]
            for j in range(width):
                low = a * x[k, j] + b * x[k1, j] + c * x[k2, j] + d * x[k3, j]
                high = e * x[k4, j] + f * x[k5, j] + g * x[k6, j] + h * x[k7, j]
                out[r, j] += low + high
    return out


@_inner
def dots(left: Any, right: Any) -> Any:
    """`left @ right.T`, in float64."""
    out = np.empty((len(left), len(right)))
    for r in range(len(left)):
        for s in range(len(right)):
            total = 0.0
            for i in range(left.shape[1]):
                total += np.float64(left[r, i]) * right[s, i]
            out[r, s] = total
    return out


@_inner
def gram_of(rows: Any) -> Any:
    """`dots(rows, rows)`, from half the work."""
    out = np.empty((len(rows), len(rows)))
    for r in range(len(rows)):
        earlier = dots(rows[r : r + 1], rows[: r + 1])
        for s in range(r + 1):
            out[r, s] = out[s, r] = earlier[0, s]
    return out


@_inner
def transposed(matrix: Any) -> Any:
    out = np.empty((matrix.shape[1], len(matrix)))
    for i in range(len(out)):
        for r in range(len(matrix)):
            out[i, r] = matrix[r, i]
    return out
