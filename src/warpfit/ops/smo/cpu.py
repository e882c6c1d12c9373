from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import FLAT, SHRINKAGE, STEPS_EACH, Duals
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import for_each
from warpfit.runtime.slabs import slabs

_COLUMNS_A_PIECE = 1 << 12
_CELLS_A_PIECE = 1 << 16


@compiled()
def _solve(
    kernel: Any, beta: Any, gradient: Any, low: Any, high: Any, tol: float, most: int
) -> int:
    diagonal, size = np.diag(kernel).astype(np.float64), len(beta)
    for step in range(most):
        i, top, bottom = 0, -np.inf, np.inf
        for k in range(size):
            if gradient[k] > top and beta[k] < high[k]:
                i, top = k, gradient[k]
            bottom = min(bottom, gradient[k] if beta[k] > low[k] else np.inf)
        if step == 0:
            tol = max(tol, SHRINKAGE * (top - bottom))
        if not top - bottom >= tol:
            return step
        j, best, bend = 0, -1.0, 1.0
        for k in range(size):
            curvature = diagonal[i] + diagonal[k] - 2 * kernel[i, k]
            curvature = curvature if curvature > 0 else FLAT
            gain = (top - gradient[k]) ** 2
            if gain > best * curvature and gradient[k] < top and beta[k] > low[k]:
                j, best, bend = k, gain / curvature, curvature
        rise, fall = high[i] - beta[i], beta[j] - low[j]
        move = min((top - gradient[j]) / bend, rise, fall)
        beta[i] = high[i] if move == rise else beta[i] + move
        beta[j] = low[j] if move == fall else beta[j] - move
        for k in range(size):
            gradient[k] -= move * (np.float64(kernel[i, k]) - kernel[j, k])
    return most


@compiled()
def _solve_each(arrays: Any, steps: Any, tol: float, most_steps: int) -> None:
    kernel, beta, gradient, low, high = arrays
    for p in range(len(steps)):
        most = min(STEPS_EACH * beta.shape[1], most_steps - steps[p])
        steps[p] += _solve(kernel[p], beta[p], gradient[p], low[p], high[p], tol, most)


def _spans(count: int, step: int) -> list[slice]:
    return [span for (span,) in slabs([count], max(step, 1))]


def solve_sets(duals: Duals, sets: Tensor, kernel: Tensor, tol: float, most_steps: int) -> Tensor:
    parts = [part.gather(1, sets) for part in (duals.beta, duals.gradient, duals.low, duals.high)]
    before, arrays = parts[0].clone(), [part.numpy() for part in (kernel, *parts)]

    def work(some: slice) -> None:
        _solve_each(tuple(a[some] for a in arrays), duals.steps.numpy()[some], tol, most_steps)

    for_each(work, _spans(len(sets), _CELLS_A_PIECE // kernel[0].numel()), torch.get_num_threads())
    duals.beta.scatter_(1, sets, parts[0])
    return parts[0] - before


@compiled("contract")
def _subtract_run(run: Any, rows: Any, first: int, slots: Any, changes: Any) -> None:
    """Four rows at a time, which hides the memory's latency."""
    whole = len(slots) // 4 * 4
    for i in range(0, whole, 4):
        a, b = rows[slots[i], first:], rows[slots[i + 1], first:]
        c, d = rows[slots[i + 2], first:], rows[slots[i + 3], first:]
        p, q, r, s = changes[i], changes[i + 1], changes[i + 2], changes[i + 3]
        for k in range(len(run)):
            run[k] -= p * a[k] + q * b[k] + r * c[k] + s * d[k]
    for i in range(whole, len(slots)):
        a, p = rows[slots[i], first:], changes[i]
        for k in range(len(run)):
            run[k] -= p * a[k]


@compiled()
def _subtract(arrays: Any, rows: Any, start: int, stop: int) -> None:
    """Members come in a few runs of neighbouring samples, which vectorise."""
    gradients, members, slots, changes = arrays
    for p in range(len(gradients)):
        held, first, samples = slots[p] >= 0, start, members[p]
        places, amounts = slots[p][held], changes[p][held]
        for end in range(start + 1, stop + 1):
            if end == stop or samples[end] != samples[end - 1] + 1:
                _subtract_run(gradients[p, first:end], rows, samples[first], places, amounts)
                first = end


def update_gradients(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    arrays = [part.numpy() for part in (duals.gradient, duals.members, slots, changes)]
    problems, length = duals.gradient.shape

    def work(piece: tuple[slice, slice]) -> None:
        some, columns = piece
        _subtract(tuple(a[some] for a in arrays), rows.numpy(), *columns.indices(length)[:2])

    pieces = product(_spans(problems, _COLUMNS_A_PIECE // length), _spans(length, _COLUMNS_A_PIECE))
    for_each(work, pieces, torch.get_num_threads())
