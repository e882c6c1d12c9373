"""Coordinate descent on a tile of rows at once, with a row in each lane."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.nmf_update.factor import DEAD, Factor, FactorUpdate
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.lanes import WIDTH, if_greater, larger, load, store, total, zeros
from warpfit.runtime.cpu.threads import for_each

_TILE = 4 * WIDTH
_WORK_A_PIECE = 1 << 23
_VALUES, _TARGETS, _OLD, _FIRST, _LAST = range(5)  # the planes of `work (5, rank, tile)`


@inner()
def _gradient(work: Any, normal: Any, k: int, plane: int) -> None:
    """Of component k. Four sums side by side hide the latency of each."""
    a, b = load(work, (_TARGETS, k, 0)), load(work, (_TARGETS, k, WIDTH))
    c, d = load(work, (_TARGETS, k, 2 * WIDTH)), load(work, (_TARGETS, k, 3 * WIDTH))
    for j in range(len(normal)):
        weight = normal[k, j]
        a -= weight * load(work, (_VALUES, j, 0))
        b -= weight * load(work, (_VALUES, j, WIDTH))
        c -= weight * load(work, (_VALUES, j, 2 * WIDTH))
        d -= weight * load(work, (_VALUES, j, 3 * WIDTH))
    store(work, (plane, k, 0), a)
    store(work, (plane, k, WIDTH), b)
    store(work, (plane, k, 2 * WIDTH), c)
    store(work, (plane, k, 3 * WIDTH), d)


@inner()
def _stretch(work: Any, roots: Any, i: int, stretch: float) -> None:
    """Each row keeps its stretched step by the rule of least_squares.cu."""
    margin = length = zeros(work)
    needed = stretch - stretch * stretch / 2
    for k in range(len(roots)):
        if roots[k]:
            old, first, last = (
                load(work, (_OLD, k, i)),
                load(work, (_FIRST, k, i)),
                load(work, (_LAST, k, i)),
            )
            step = load(work, (_VALUES, k, i)) - old
            far, there = old + stretch * step, first + stretch * (last - first)
            clip = larger(0 - far, 0)
            margin += (
                step * (stretch * (first + there) - needed * (first + last)) + 2 * clip * there
            )
            length += roots[k] * clip
            store(work, (_OLD, k, i), far + clip)
    for k in range(len(roots)):
        if roots[k]:
            plain, far = load(work, (_VALUES, k, i)), load(work, (_OLD, k, i))
            value = if_greater(length * length, margin, plain, far)
            store(work, (_VALUES, k, i), if_greater(load(work, (_TARGETS, k, i)), 0, value, 0))


@compiled()
def descend_rows(factor: Any, targets: Any, gram: Any, rule: Any, span: Any) -> Any:
    """Move some rows of `factor (rank, size)`, and return their sums of `Factor.gradient_norms`.

    `span` has the first row, the stop, and the row that `targets` begin with.
    """
    (passes, l1, l2, stretch), (first, stop, origin), rank = rule, span, len(factor)
    work, normal = np.empty((5, rank, _TILE), factor.dtype), np.empty((rank, rank), factor.dtype)
    roots, free, whole = np.empty(rank), 0.0, 0.0  # a dead component's root is zero
    for k in range(rank):
        for j in range(rank):
            normal[k, j] = gram[k, j] + (l2 if j == k else 0)
        roots[k] = np.sqrt(normal[k, k]) if normal[k, k] > DEAD else 0
    for start in range(first, stop, _TILE):
        count, violations, sums = min(stop - start, _TILE), zeros(work), zeros(work)
        for k in range(rank):
            for i in range(0, _TILE, WIDTH):
                if i + WIDTH <= count:
                    value, target = (
                        load(factor, (k, start + i)),
                        load(targets, (k, start - origin + i)),
                    )
                else:
                    for j in range(i, i + WIDTH):
                        work[_VALUES, k, j] = factor[k, start + j] if j < count else 0
                        work[_TARGETS, k, j] = targets[k, start - origin + j] if j < count else 0
                    value, target = load(work, (_VALUES, k, i)), load(work, (_TARGETS, k, i))
                store(work, (_VALUES, k, i), value)
                store(work, (_OLD, k, i), value)
                store(work, (_TARGETS, k, i), target - l1)
                sums += target

        for turn in range(passes + 2):  # the first and the last only take gradients
            for k in range(rank):
                if not roots[k]:
                    continue
                _gradient(work, normal, k, _LAST if turn else _FIRST)
                inverse = 1 / normal[k, k]
                for i in range(0, _TILE if turn <= passes else 0, WIDTH):
                    value = load(work, (_VALUES, k, i))
                    if turn:
                        moved = value + load(work, (_LAST, k, i)) * inverse
                        store(work, (_VALUES, k, i), larger(moved, 0))
                    else:
                        gradient = load(work, (_FIRST, k, i))
                        violations += larger(gradient, if_greater(value, 0, 0 - gradient, 0))
        for i in range(0, count, WIDTH):
            _stretch(work, roots, i, stretch)
        for k in range(rank):
            row = factor[k, start:]
            for i in range(count):
                row[i] = work[_VALUES, k, i]
        free, whole = free + total(violations), whole + total(sums)
    return free, whole


def descend(own: Factor, gram: Tensor, targets: Tensor, rule: FactorUpdate) -> None:
    models, rank, size = targets.shape
    values, wanted, grams = own.values.numpy(), targets.contiguous().numpy(), gram.numpy()
    work_a_row = (rule.passes + 2) * rank * rank
    each = max(_WORK_A_PIECE // work_a_row // _TILE, 1) * _TILE
    sums = np.zeros((models, len(range(0, size, each)), 2))

    def work(piece: tuple[int, int]) -> None:
        m, first = piece
        span = first, min(first + each, size), 0
        sums[m, first // each] = descend_rows(values[m], wanted[m], grams[m], rule.of_descent, span)

    threads = min(torch.get_num_threads(), models * size * work_a_row // _WORK_A_PIECE)
    for_each(work, product(range(models), range(0, size, each)), threads)
    own.gradient_norms.numpy()[:] = sums.sum(1)
