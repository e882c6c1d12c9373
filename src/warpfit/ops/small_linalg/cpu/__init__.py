"""Compiled loops that take several matrices at once, one in each lane of a vector.

As in NumPy, they work in float64 whatever the type.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layout import Layout, contiguous
from warpfit.ops.small_linalg.cpu.elimination import eliminate
from warpfit.ops.small_linalg.cpu.jacobi import diagonalise
from warpfit.ops.small_linalg.cpu.stacks import SIGNS, stack_of
from warpfit.ops.small_linalg.jobs import BY_ROTATIONS, DETERMINANTS, POSITIVE, Job
from warpfit.runtime.cpu.threads import in_ranges, threads_for

Loop = Callable[[int, int], int]


def _elimination(
    job: Job, layouts: Sequence[Layout], inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> Loop:
    *batch, n, columns = layouts[-1].shape
    a, b = (stack_of(layouts[place], inputs[place]) for place in (0, -1))
    shape = (1, 1) if job in DETERMINANTS else (n, columns)
    x = stack_of(contiguous((math.prod(batch), *shape)), results[0])
    logarithms = results[1].flatten().numpy() if job == "slogdet" else np.empty(0, x[0].dtype)
    columns = 0 if job == "cholesky" or job in DETERMINANTS else columns
    signs = SIGNS if inputs[0].is_complex() else None
    return partial(eliminate, a, b, x, logarithms, columns, job in POSITIVE, job == "inv", signs)


def _rotations(
    job: Job, layouts: Sequence[Layout], inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> Loop:
    *batch, m, n = (layout := layouts[0]).shape
    count, k, epsilon = math.prod(batch), min(m, n), torch.finfo(inputs[0].dtype).eps
    left, diagonal, right = results if job == "svd" else (results[1], *results)
    values = stack_of(contiguous((count, 1, k)), diagonal)
    u = stack_of(contiguous((count, m, k)).transposed, left)
    v = stack_of(contiguous((count, k, n)), right) if job == "svd" else u
    # A wide matrix's transpose has its singular vectors on the other sides.
    a, sides = (layout.transposed, (u, v)) if m >= n else (layout, (v, u))
    return partial(diagonalise, stack_of(a, inputs[0]), values, *sides, job == "eigh", epsilon)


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
    firsts = in_ranges(method(job, layouts, inputs, results), math.prod(batch), threads)
    return next((first for first in firsts if check and first >= 0), None)
