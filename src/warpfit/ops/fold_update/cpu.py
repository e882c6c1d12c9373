"""The steps of fold_update.cu. Inner loops run along a class's slices, where they vectorise."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.als_update.models import VANISHED, Models
from warpfit.ops.fold_update.layout import Blocks
from warpfit.ops.row_step.config import PASSES, TINY
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import for_each

_WORK_A_PIECE = 1 << 20
_compiled = compiled("contract", "reassoc")


@_compiled
def _by_diagonal(grams: Any, model: int, mode: int, rank: int) -> Any:
    """The product of the other modes' Gram matrices, split by the sum of their classes."""
    classes = grams.shape[2]
    sums = np.zeros((classes, rank, rank))
    sums[0] = 1
    for other in range(len(grams)):
        if other != mode:
            earlier, sums = sums, np.zeros_like(sums)
            for a in range(classes):
                for b in range(classes):
                    total, gram = sums[(a + b) % classes], grams[other, model, b]
                    for r in range(rank):
                        for s in range(rank):
                            total[r, s] += earlier[a, r, s] * gram[r, s]
    return sums


@_compiled
def _add_product(out: Any, sign: float, matrix: Any, rows: Any) -> None:
    for r in range(len(out)):
        for s in range(len(rows)):
            factor = sign * matrix[r, s]
            for i in range(out.shape[1]):
                out[r, i] += factor * rows[s, i]


@_compiled
def _inverse(matrix: Any, damping: float) -> Any:
    """Gauss-Jordan. A positive definite matrix needs no pivoting."""
    a = matrix + damping * np.eye(len(matrix))
    for k in range(len(a)):
        pivot, a[k, k] = 1 / a[k, k], 1
        for s in range(len(a)):
            a[k, s] *= pivot
        for r in range(len(a)):
            if r != k:
                factor, a[r, k] = a[r, k], 0
                for s in range(len(a)):
                    a[r, s] -= factor * a[k, s]
    return a


@_compiled
def _gains(normal: Any, gradient: Any, step: Any) -> Any:
    rest, gains = 2 * gradient, np.zeros(step.shape[1])
    _add_product(rest, -1.0, normal, step)
    for r in range(len(step)):
        for i in range(len(gains)):
            gains[i] += step[r, i] * rest[r, i]
    return gains


@_compiled
def _bounded_step(normal: Any, gradient: Any, rows: Any, relaxation: float, damping: float) -> Any:
    step, rest, change = np.zeros_like(rows), gradient.copy(), np.empty((1, rows.shape[1]))
    for _ in range(PASSES):
        for r in range(len(rows)):
            inverse = 1 / (normal[r, r] + damping)
            for i in range(rows.shape[1]):
                moved = max(step[r, i] + rest[r, i] * inverse, -rows[r, i])
                change[0, i], step[r, i] = moved - step[r, i], moved
            _add_product(rest, -1.0, normal[r].reshape(-1, 1), change)
    stretched = np.maximum(relaxation * step, -rows)
    least = relaxation * (2 - relaxation) / 2 * _gains(normal, gradient, step)
    return np.where(_gains(normal, gradient, stretched) >= least, stretched, step)


@_compiled
def _update(own: Any, shared: Any, mode: int, ridge: float, bounded: bool, span: Any) -> None:
    factor, product, weights, controls, gain, seen, ranks = own
    order, starts, grams = shared
    classes = grams.shape[2]
    for model in range(span[0], span[1]):
        rank, (relaxation, damping) = ranks[model], controls[model]
        sums, fitted = _by_diagonal(grams, model, mode, rank), np.empty((rank, len(order)))
        gain[model], own_grams = 0, grams[mode, model]
        for group in range(classes):
            members, normal = order[starts[group] : starts[group + 1]], ridge * np.eye(rank)
            if len(members) == 0:
                continue
            for other in range(classes):
                normal += seen[model, (group + other) % classes] * sums[other]
            rows, gradient = np.empty((rank, len(members))), np.empty((rank, len(members)))
            for r in range(rank):
                for i, member in enumerate(members):
                    rows[r, i] = factor[model, r, member] * weights[model, r]
                    gradient[r, i] = product[model, r, member]
            _add_product(gradient, -1.0, normal, rows)
            shift = damping * np.trace(normal) / rank + TINY
            if bounded:
                step = _bounded_step(normal, gradient, rows, relaxation, shift)
                gain[model] += _gains(normal, gradient, step).sum()
            else:
                step, fall = np.zeros_like(rows), 0.0
                _add_product(step, relaxation, _inverse(normal, shift), gradient)
                for r in range(rank):
                    for i in range(len(members)):
                        fall += step[r, i] * (
                            gradient[r, i] * (2 - relaxation) + step[r, i] * shift
                        )
                gain[model] += fall
            for r in range(rank):
                for i, member in enumerate(members):
                    fitted[r, member] = rows[r, i] = rows[r, i] + step[r, i]
                for s in range(r + 1):
                    total = 0.0
                    for i in range(len(members)):
                        total += rows[r, i] * rows[s, i]
                    own_grams[group, r, s] = own_grams[group, s, r] = total
        _normalise(fitted, factor[model], weights[model], own_grams, order, starts)


@_compiled
def _normalise(fitted: Any, factor: Any, weights: Any, grams: Any, order: Any, starts: Any) -> None:
    rank = len(fitted)
    squares = np.array([grams[:, r, r].sum() for r in range(rank)])
    shrinks = np.where(squares > VANISHED, 1 / np.sqrt(squares), 0.0)
    for r in range(rank):
        weights[r] = squares[r] * shrinks[r]
        if shrinks[r]:  # or it keeps its direction, so that the next update can bring it back
            for i in range(fitted.shape[1]):
                factor[r, i] = fitted[r, i] * shrinks[r]
    for group in range(len(grams)):
        for r in range(rank):
            for s in range(rank):
                grams[group, r, s] *= shrinks[r] * shrinks[s]
                if not (shrinks[r] and shrinks[s]):
                    for i in order[starts[group] : starts[group + 1]]:
                        grams[group, r, s] += np.float64(factor[r, i]) * factor[s, i]


def fold_update(
    models: Models, blocks: Blocks, mode: int, product: Tensor, gain: Tensor, nonnegative: bool
) -> None:
    parts = (models.factors[mode], product, models.weights, models.controls, gain)
    own = tuple(part.numpy() for part in (*parts, blocks.seen, blocks.ranks))
    shared = tuple(
        part.numpy() for part in (blocks.orders[mode], blocks.starts[mode], blocks.grams)
    )
    count, rank, size = product.shape
    step = max(_WORK_A_PIECE // (rank**2 * (size + 8 * rank)), 1)

    def work(first: int) -> None:
        _update(own, shared, mode, models.ridge, nonnegative, (first, min(first + step, count)))

    for_each(work, range(0, count, step), torch.get_num_threads())
