"""Whole rounds of k-means, and all of a step of k-means++ but its distances."""

from typing import Any

import numpy as np

from warpfit.ops.clusters.cpu import average, move_rows
from warpfit.ops.distances.cpu import fill_norms, search
from warpfit.runtime.cpu.jit import compiled


@compiled()
def rounds(x: Any, sums: Any, state: Any, most: int, tolerance: float) -> int:
    """How many it made. It stops early at a squared shift of `tolerance`, or an empty cluster."""
    (cells, weights, roundings, labels, digits), (before, centres, summary) = sums, state
    norms, fresh = np.empty(len(centres), x.dtype), np.empty(len(x), np.int32)
    first = np.int64(0)  # not a constant, for which the loops would be compiled again
    for done in range(most):
        for cluster in range(len(centres)):
            for k in range(centres.shape[1]):
                before[cluster, k] = centres[cluster, k]
        fill_norms(before, norms, first, len(norms))
        search(x, before, norms, fresh, first, len(x))
        move_rows(cells, weights, roundings, labels, fresh, digits)
        average(digits, before, centres, summary)
        if summary[0] <= tolerance or summary[1]:
            return done + 1
    return most


@compiled("reassoc")
def keep_best(squares: Any, rows: Any, closest: Any, weights: Any) -> int:
    """Of the candidate `rows`, with their `squares` to each sample. It lowers `closest`."""
    best, least = 0, np.inf
    for trial in range(len(rows)):
        own, total = squares[trial], 0.0
        own[rows[trial]] = 0
        for i in range(len(own)):
            total += (own[i] if own[i] < closest[i] else closest[i]) * weights[i]
        if total < least:
            best, least = trial, total
    for i in range(len(closest)):
        closest[i] = squares[best, i] if squares[best, i] < closest[i] else closest[i]
    return rows[best]


@compiled()
def draw(odds: Any, weights: Any, draws: Any) -> Any:
    """A sample for each of the `draws`, which are from 0 to 1."""
    cumulative, total, rows = np.empty(len(odds)), 0.0, np.empty(len(draws), np.int64)
    for i in range(len(odds)):
        total += odds[i] * weights[i]
        cumulative[i] = total
    for trial in range(len(draws)):
        low, high = 0, len(odds) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (middle + 1, high) if cumulative[middle] <= draws[trial] * total else (low, middle)
            )
        rows[trial] = low
    return rows
