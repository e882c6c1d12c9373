"""`row_step` as a loop for other loops. It follows row_step.cuh, with a row in each lane."""

from typing import Any

import numpy as np

from warpfit.ops.row_step.config import TINY
from warpfit.runtime.cpu.jit import inner
from warpfit.runtime.cpu.lanes import WIDTH, if_greater, larger, load, store, total, zeros

# The planes of `work (planes, rank, WIDTH)`. The normal matrices take the rest.
_ROWS, _GRADIENT, _STEP, _REST, _INVERSE, _NORMAL = range(6)


@inner()
def _solve(work: Any, shift: Any, relaxation: float) -> Any:
    """Gaussian elimination on the upper triangle, which it overwrites."""
    rank, gain = work.shape[1], zeros(work)
    for k in range(rank):
        inverse = 1 / (load(work, (_NORMAL + k, k, 0)) + shift)
        store(work, (_INVERSE, k, 0), inverse)
        for r in range(k + 1, rank):
            factor = load(work, (_NORMAL + k, r, 0)) * inverse
            rest = load(work, (_REST, r, 0)) - factor * load(work, (_REST, k, 0))
            store(work, (_REST, r, 0), rest)
            for s in range(r, rank):
                entry = load(work, (_NORMAL + r, s, 0)) - factor * load(work, (_NORMAL + k, s, 0))
                store(work, (_NORMAL + r, s, 0), entry)
    for k in range(rank - 1, -1, -1):
        rest = load(work, (_REST, k, 0))
        for s in range(k + 1, rank):
            rest -= load(work, (_NORMAL + k, s, 0)) * load(work, (_REST, s, 0))
        rest *= load(work, (_INVERSE, k, 0))
        store(work, (_REST, k, 0), rest)
        move = relaxation * rest
        store(work, (_STEP, k, 0), move)
        gain += move * (load(work, (_GRADIENT, k, 0)) * (2 - relaxation) + move * shift)
    return gain


@inner()
def _descend(work: Any, shift: Any, relaxation: float, passes: int) -> Any:
    """Coordinate descent, stretched if the bound does not spoil that."""
    rank, plain, other = work.shape[1], zeros(work), zeros(work)
    for k in range(rank):
        store(work, (_INVERSE, k, 0), 1 / (load(work, (_NORMAL + k, k, 0)) + shift))
    for _ in range(passes):
        for k in range(rank):
            step = load(work, (_STEP, k, 0))
            wanted = step + load(work, (_REST, k, 0)) * load(work, (_INVERSE, k, 0))
            moved = larger(wanted, 0 - load(work, (_ROWS, k, 0)))
            store(work, (_STEP, k, 0), moved)
            for s in range(rank):
                fall = load(work, (_NORMAL + k, s, 0)) * (moved - step)
                store(work, (_REST, s, 0), load(work, (_REST, s, 0)) - fall)

    for k in range(rank):  # the stretched step takes the place of the rest
        step = load(work, (_STEP, k, 0))
        plain += step * (load(work, (_GRADIENT, k, 0)) + load(work, (_REST, k, 0)))
        store(work, (_REST, k, 0), larger(relaxation * step, 0 - load(work, (_ROWS, k, 0))))
    for k in range(rank):
        rest = 2 * load(work, (_GRADIENT, k, 0))
        for s in range(rank):
            rest -= load(work, (_NORMAL + k, s, 0)) * load(work, (_REST, s, 0))
        other += load(work, (_REST, k, 0)) * rest
    least = relaxation * (2 - relaxation) / 2 * plain
    for k in range(rank):
        step = if_greater(least, other, load(work, (_STEP, k, 0)), load(work, (_REST, k, 0)))
        store(work, (_STEP, k, 0), step)
    return if_greater(least, other, plain, other)


@inner()
def step_rows(normals: Any, targets: Any, rows: Any, settings: Any, passes: int) -> float:
    """Move `rows (rank, size)` in place, and return the gain. `normals` are one, or one a row."""
    (bounded, ridge, relaxation, damping), (rank, size) = settings, rows.shape
    work = np.empty((_NORMAL + rank, rank, WIDTH))
    gain = zeros(work)
    for first in range(0, size, WIDTH):
        for lane in range(WIDTH):
            row = first + lane
            inside, own = row < size, min(row, len(normals) - 1)
            for r in range(rank):
                work[_ROWS, r, lane] = rows[r, row] if inside else 0
                work[_GRADIENT, r, lane] = targets[r, row] if inside else 0
                for s in range(rank):
                    work[_NORMAL + r, s, lane] = normals[own, r, s]
        trace = largest = zeros(work)
        for r in range(rank):
            entry, gradient = load(work, (_NORMAL + r, r, 0)) + ridge, load(work, (_GRADIENT, r, 0))
            entry, largest = (
                larger(entry, 0 - entry),
                larger(largest, larger(gradient, 0 - gradient)),
            )
            store(work, (_NORMAL + r, r, 0), entry)
            for s in range(rank):
                gradient -= load(work, (_NORMAL + r, s, 0)) * load(work, (_ROWS, s, 0))
            store(work, (_GRADIENT, r, 0), gradient)
            trace += entry
        empty = 0 if bounded else -1  # under a bound, a slice of zeros gets exactly zeros
        for r in range(rank):
            value, gradient = load(work, (_ROWS, r, 0)), load(work, (_GRADIENT, r, 0))
            store(work, (_STEP, r, 0), if_greater(largest, empty, 0, 0 - value))
            store(work, (_REST, r, 0), if_greater(largest, empty, gradient, 0))
        shift = damping * trace / rank + TINY
        gain += (
            _descend(work, shift, relaxation, passes)
            if bounded
            else _solve(work, shift, relaxation)
        )
        for lane in range(min(size - first, WIDTH)):
            for r in range(rank):
                rows[r, first + lane] += work[_STEP, r, lane]
    return total(gain)
