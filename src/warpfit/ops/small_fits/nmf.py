"""Coordinate descent on one model of NMF."""

from typing import Any

import numpy as np

from warpfit.ops.nmf_update.cpu import descend_rows
from warpfit.ops.nmf_update.factor import DEAD
from warpfit.ops.row_grams.config import FLOAT64_ROUNDING
from warpfit.ops.row_grams.cpu import slice_grams
from warpfit.ops.row_step.cpu import step_rows
from warpfit.ops.small_fits.products import gram_of, multiply
from warpfit.ops.spmm.cpu import PLAIN, add_rows
from warpfit.runtime.cpu.jit import compiled, inner


@inner()
def _descend_by_rows(own: Any, targets: Any, gram: Any, other: Any, marks: Any, rule: Any) -> Any:
    """As `descend` in nmf_update/reference.py. It returns `Factor.gradient_norms`."""
    (words, of_missing), (passes, l1, l2, stretch), (rank, size) = marks, rule, own.shape
    products, normals = np.ones((2, rank, rank)), np.empty((len(words), rank, rank))
    for r in range(rank):
        for s in range(rank):
            products[0, r, s] = gram[r, s]
    slice_grams(words, of_missing, np.ones((rank, 1)), other, products, FLOAT64_ROUNDING, normals)
    rows, free, whole = own.copy(), 0.0, 0.0
    for i in range(size):
        normal = normals[min(i, len(normals) - 1)]
        for r in range(rank):
            whole, targets[r, i] = whole + targets[r, i], targets[r, i] - l1
            gradient = targets[r, i] - l2 * own[r, i]
            for s in range(rank):
                gradient -= normal[r, s] * own[s, i]
            if gram[r, r] + l2 > DEAD:
                free += abs(gradient) if own[r, i] > 0 else max(gradient, 0.0)
    step_rows(normals, targets, rows, (True, l2, stretch, 0.0), passes)
    for r in range(rank):
        for i in range(size if gram[r, r] + l2 > DEAD else 0):
            own[r, i] = rows[r, i] if targets[r, i] > 0 else 0
    return free, whole


@compiled()
def iterate(cells: Any, marks: Any, factors: Any, rules: Any, count: int, norms: Any) -> None:
    """Each argument before `count` is a pair, with one for each mode. `marks` may be None instead.

    `norms` takes the last iteration's sums, as in `Factor`.
    """
    for _ in range(count):
        norms[0] = norms[1] = 0
        for mode in range(2):
            own, other = factors[mode], factors[1 - mode]
            targets, gram, rule = multiply(other, cells[mode]), gram_of(other), rules[mode]
            if marks is None:
                sums = descend_rows(
                    own, targets, gram, rule, (np.int64(0), own.shape[1], np.int64(0))
                )
            else:
                sums = _descend_by_rows(own, targets, gram, other, marks[mode], rule)
            norms[0] += sums[0]
            norms[1] += sums[1]


@compiled()
def update_sparse_rows(
    matrix: Any, own: Any, other: Any, scale: float, rule: Any, first: int, stop: int, sums: Any
) -> None:
    """All that an update does to some rows, while they are in the cache.

    `own` is a factor, and its copy with a row for each slice. `other` is that copy of the other
    factor, and its Gram matrix. `sums` takes these rows' Gram matrix, then `gradient_norms`.
    """
    (factor, by_slices), (other_slices, gram) = own, other
    rank, part = len(factor), np.empty((len(factor), stop - first), factor.dtype)
    add_rows(matrix, by_slices, other_slices, part, np.int64(PLAIN), (scale, 0.0), first, stop)
    sums[-2], sums[-1] = descend_rows(factor, part, gram, rule, (first, stop, first))
    for r in range(rank):
        row = factor[r, first:]
        for i in range(stop - first):
            part[r, i] = by_slices[np.uint64(first + i), r] = row[i]
    gram = gram_of(part)
    for r in range(rank):
        for s in range(rank):
            sums[r * rank + s] = gram[r, s]
