"""Products with a few rows, as loops for other loops. All arrays are contiguous."""

from typing import Any

import numpy as np

from warpfit.runtime.jit import inner

_inner = inner("contract", "reassoc", "nsz")


@_inner
def multiply(rows: Any, x: Any) -> Any:
    """`rows @ x`. Eight terms at a time spare loads and stores of the result."""
    (depth, width), out = x.shape, np.empty((len(rows), x.shape[1]), x.dtype)
    for r in range(len(rows)):
        for j in range(width):
            out[r, j] = 0
    for eight in range(depth // 8):
        k = 8 * eight
        for r in range(len(rows)):
            a, b, c, d = rows[r, k], rows[r, k + 1], rows[r, k + 2], rows[r, k + 3]
            e, f, g, h = rows[r, k + 4], rows[r, k + 5], rows[r, k + 6], rows[r, k + 7]
            for j in range(width):
                low = a * x[k, j] + b * x[k + 1, j] + c * x[k + 2, j] + d * x[k + 3, j]
                high = e * x[k + 4, j] + f * x[k + 5, j] + g * x[k + 6, j] + h * x[k + 7, j]
                out[r, j] += low + high
    for k in range(depth // 8 * 8, depth):
        for r in range(len(rows)):
            a = rows[r, k]
            for j in range(width):
                out[r, j] += a * x[k, j]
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
