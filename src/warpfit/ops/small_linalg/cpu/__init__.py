"""Compiled loops that take several matrices at once, one in each lane of a vector.

As in NumPy, they work in float64 whatever the type. Elimination is so short that only code for its
own size keeps up with memory. Jacobi's method is one loop for all sizes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from warpfit.ops.layout import Layout, contiguous
from warpfit.ops.small_linalg.cpu.jacobi import diagonalise
from warpfit.ops.small_linalg.cpu.loops import loop_for
from warpfit.ops.small_linalg.cpu.stacks import described
from warpfit.ops.small_linalg.jobs import BY_ROTATIONS, DETERMINANTS, Job
from warpfit.ops.staging import MOST_BATCH_AXES
from warpfit.runtime.cpu.threads import in_ranges, threads_for

Loop = Callable[[int, int], int]  # from a range of matrices, to the first that fails or its end


def _elimination(
    job: Job, layouts: Sequence[Layout], inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> Loop:
    *batch, n, columns = layouts[-1].shape
    shape = (math.prod(batch), *((1, 1) if job in DETERMINANTS else (n, columns)))
    # Where a job lacks b or logarithms, a and x stand in.
    given = [described(layouts[place], inputs[place]) for place in (0, -1)]
    forms, stacks = zip(
        *given, *(described(contiguous(shape), results[p]) for p in (0, -1)), strict=True
    )
    return partial(loop_for(job, forms, stacks[0][0].dtype.name), stacks)


def _stack(layout: Layout, start: Tensor) -> tuple:
    unused = MOST_BATCH_AXES + 2 - len(layout.shape)
    return layout.buffer(start), (1,) * unused + layout.shape, (0,) * unused + layout.strides


def _rotations(
    job: Job, layouts: Sequence[Layout], inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> Loop:
    *batch, m, n = (layout := layouts[0]).shape
    count, k, epsilon = math.prod(batch), min(m, n), torch.finfo(inputs[0].dtype).eps
    left, diagonal, right = results if job == "svd" else (results[1], *results)
    values = _stack(contiguous((count, 1, k)), diagonal)
    u = _stack(contiguous((count, m, k)).transposed, left)
    v = _stack(contiguous((count, k, n)), right) if job == "svd" else u
    # A wide matrix's transpose has its singular vectors on the other sides.
    a, sides = (layout.transposed, (u, v)) if m >= n else (layout, (v, u))
    return partial(diagonalise, _stack(a, inputs[0]), values, *sides, job == "eigh", epsilon)


def run(
    job: Job,
    layouts: Sequence[Layout],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    check: bool,
) -> int | None:
    *batch, m, n = layouts[0].shape
    method, effort = (_rotations, 200) if job in BY_ROTATIONS else (_elimination, 10)
    threads = threads_for(effort * math.prod(batch) * m * n * (n + layouts[-1].shape[-1]))
    loop = method(job, layouts, inputs, results)

    def failure_in(start: int, stop: int) -> int | None:
        return first if (first := loop(start, stop)) < stop and check else None

    firsts = in_ranges(failure_in, math.prod(batch), threads)
    return next((first for first in firsts if first is not None), None)
