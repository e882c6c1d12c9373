from collections.abc import Iterator
from itertools import product
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import FLAT, SHRINKAGE, STEPS_EACH, Duals
from warpfit.runtime.threads import share

_COLUMNS_A_PIECE = 1 << 13


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _solve(kernel: Any, beta: Any, slope: Any, low: Any, high: Any, tol: float, most: int) -> int:
    diagonal, size = np.diag(kernel).astype(np.float64), len(beta)
    for step in range(most):
        i, top, bottom = 0, -np.inf, np.inf
        for k in range(size):
            if slope[k] > top and beta[k] < high[k]:
                i, top = k, slope[k]
            bottom = min(bottom, slope[k] if beta[k] > low[k] else np.inf)
        if step == 0:
            tol = max(tol, SHRINKAGE * (top - bottom))
        if not top - bottom >= tol:
            return step
        j, best, bend = 0, -1.0, 1.0
        for k in range(size):
            curvature = diagonal[i] + diagonal[k] - 2 * kernel[i, k]
            curvature = curvature if curvature > 0 else FLAT
            gain = (top - slope[k]) ** 2
            if gain > best * curvature and slope[k] < top and beta[k] > low[k]:
                j, best, bend = k, gain / curvature, curvature
        rise, fall = high[i] - beta[i], beta[j] - low[j]
        move = min((top - slope[j]) / bend, rise, fall)
        beta[i] = high[i] if move == rise else beta[i] + move
        beta[j] = low[j] if move == fall else beta[j] - move
        for k in range(size):
            slope[k] -= move * (np.float64(kernel[i, k]) - kernel[j, k])
    return most


def solve_sets(duals: Duals, sets: Tensor, kernel: Tensor, tol: float, most_steps: int) -> Tensor:
    parts = [part.gather(1, sets) for part in (duals.beta, duals.slope, duals.low, duals.high)]
    before, arrays = parts[0].clone(), [part.numpy() for part in (kernel, *parts)]
    steps = duals.steps.numpy()

    def work(problems: Iterator[int]) -> None:
        for problem in problems:
            most = min(STEPS_EACH * sets.shape[1], most_steps - steps[problem])
            steps[problem] += _solve(*(array[problem] for array in arrays), tol, most)

    share(work, range(len(sets)), torch.get_num_threads())
    duals.beta.scatter_(1, sets, parts[0])
    return parts[0] - before


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def _subtract(slope: Any, members: Any, rows: Any, slots: Any, changes: Any) -> None:
    """Members come in a few runs of neighbouring samples, which vectorise."""
    first = 0
    for stop in range(1, len(members) + 1):
        if stop == len(members) or members[stop] != members[stop - 1] + 1:
            run = slope[first:stop]
            for slot, change in zip(slots, changes):  # noqa: B905
                if slot >= 0:
                    row = rows[slot, members[first] : members[stop - 1] + 1]
                    for k in range(len(run)):
                        run[k] -= change * row[k]
            first = stop


def update_slopes(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    slope, members, matrix = duals.slope.numpy(), duals.members.numpy(), rows.numpy()
    places, amounts = slots.numpy(), changes.numpy()

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        for problem, first in pieces:
            part = problem, slice(first, first + _COLUMNS_A_PIECE)
            _subtract(slope[part], members[part], matrix, places[problem], amounts[problem])

    firsts = range(0, slope.shape[1], _COLUMNS_A_PIECE)
    share(work, product(range(len(slope)), firsts), torch.get_num_threads())
