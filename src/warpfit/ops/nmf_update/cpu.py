"""Coordinate descent on a tile of rows at once, so that the inner loops are vector arithmetic."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from warpfit.ops.nmf_update.factor import DEAD, Factor, Rule
from warpfit.runtime.threads import share

_TILE = 64
_WORK_A_PIECE = 1 << 23
_compiled = numba.njit(nogil=True, cache=True, fastmath={"contract", "nsz"}, error_model="numpy")


@_compiled
def _slope(out: Any, target: Any, weights: Any, rows: Any) -> None:
    """target − weights @ rows. Four terms at a time spare loads and stores of `out`."""
    for i in range(_TILE):
        out[i] = target[i]
    for j in range(0, len(rows), 4):
        a, b, c, d = weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        for i in range(_TILE):
            out[i] -= a * rows[j, i] + b * rows[j + 1, i] + c * rows[j + 2, i] + d * rows[j + 3, i]


@_compiled
def _descend_tile(work: Any, normal: Any, alive: Any, passes: int, stretch: Any) -> float:
    """Move `work[0]` towards the targets in `work[1]`, and return the size of the free slopes."""
    values, targets, old, firsts = work[0], work[1], work[2], work[3]
    slope, free, margin, length = work[4, 0], work[4, 1], work[4, 2], work[4, 3]
    zero = stretch - stretch
    old[:], work[4, :4] = values, 0
    for k in alive:
        _slope(firsts[k], targets[k], normal[k], values)
        for i in range(_TILE):
            free[i] += abs(firsts[k, i]) if values[k, i] > 0 else max(firsts[k, i], zero)

    for _ in range(passes):
        for k in alive:
            _slope(slope, targets[k], normal[k], values)
            inverse = np.reciprocal(normal[k, k])
            for i in range(_TILE):
                values[k, i] = max(values[k, i] + slope[i] * inverse, zero)

    # Each row keeps its stretched step by the rule of least_squares.cu.
    needed = stretch - stretch * stretch / 2
    for k in alive:
        _slope(slope, targets[k], normal[k], values)
        root = np.sqrt(normal[k, k])
        for i in range(_TILE):
            step, first = values[k, i] - old[k, i], firsts[k, i]
            far, there = old[k, i] + stretch * step, first + stretch * (slope[i] - first)
            clip = max(-far, zero)
            margin[i] += step * (stretch * (first + there) - needed * (first + slope[i]))
            margin[i] += (clip + clip) * there
            length[i] += root * clip
            old[k, i] = far + clip
    for k in alive:
        for i in range(_TILE):
            value = old[k, i] if margin[i] >= length[i] * length[i] else values[k, i]
            values[k, i] = value if targets[k, i] > 0 else zero
    return free.sum()


@_compiled
def _descend(arrays: Any, passes: int, l1: Any, stretch: Any, first: int, stop: int) -> float:
    factor, targets, normal = arrays
    work = np.zeros((5, normal.shape[1], _TILE), factor.dtype)
    alive, violation = np.flatnonzero(np.diag(normal) > DEAD), 0.0
    for start in range(first, stop, _TILE):
        count = min(stop - start, _TILE)
        work[:2, :, count:] = 0
        for k in range(len(factor)):
            for i in range(count):
                work[0, k, i], work[1, k, i] = factor[k, start + i], targets[k, start + i] - l1
        violation += _descend_tile(work, normal, alive, passes, stretch)
        for k in range(len(factor)):
            for i in range(count):
                factor[k, start + i] = work[0, k, i]
    return violation


def descend(own: Factor, gram: Tensor, targets: Tensor, rule: Rule) -> None:
    models, rank, size = targets.shape
    values, wanted = own.values.numpy(), targets.numpy()
    normals = np.zeros((models, rank, rank + -rank % 4), values.dtype)
    normals[..., :rank] = gram.numpy() + rule.l2 * np.eye(rank)
    setting = (rule.passes, *np.array([rule.l1, rule.step], values.dtype))
    work_a_row = (rule.passes + 2) * rank * rank
    each = max(_WORK_A_PIECE // work_a_row // _TILE, 1) * _TILE
    violations = np.zeros((models, len(range(0, size, each))))

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        for m, first in pieces:
            arrays, stop = (values[m], wanted[m], normals[m]), min(first + each, size)
            violations[m, first // each] = _descend(arrays, *setting, first, stop)

    threads = min(torch.get_num_threads(), models * size * work_a_row // _WORK_A_PIECE)
    share(work, product(range(models), range(0, size, each)), threads)
    own.slopes.numpy()[:] = np.stack([violations.sum(1), wanted.sum((1, 2))], 1)
