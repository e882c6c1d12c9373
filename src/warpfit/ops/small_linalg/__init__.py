"""Solves and factorisations of many small matrices, with any strides.

A matrix that fails gets NaN in all its results, and changes no other's.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_on
from warpfit.ops.layout import Layout, contiguous, merge_batch_axes
from warpfit.ops.small_linalg import config, reference
from warpfit.ops.small_linalg.jobs import BY_ROTATIONS, Job, results_of
from warpfit.ops.staging import MOST_BATCH_AXES
from warpfit.runtime.memory import allocate, working_on

Run = Callable[[Sequence[Tensor], bool], tuple[list[Tensor], int | None]]


def prepare(job: Job, inputs: Sequence[Layout], dtype: torch.dtype, device: torch.device) -> Run:
    """A function `(inputs, check)` of a, or of a and b. It returns the results, which are
    contiguous, and under `check` the flat index of the first matrix that failed.
    """
    a, b = inputs[0], inputs[1] if inputs[1:] else None
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in inputs))
    kinds = results_of(job, a.shape[-2:], b and b.shape[-2:], dtype)
    whole = [contiguous((*batch, *x.shape[-2:])) for x in inputs]

    def by_reference(given: Sequence[Tensor], check: bool) -> tuple[list[Tensor], int | None]:
        with working_on(device):
            results, first = reference.run(job, given, check)
        return [x.resolve_conj().contiguous() for x in results], first

    if any(0 in x.shape for x in inputs) or not config.is_small(job, a, b, dtype):
        return by_reference
    *merged, _ = merge_batch_axes([*inputs, whole[0]])
    if len(merged[0].shape) - 2 > MOST_BATCH_AXES:
        run = prepare(job, whole, dtype, device)
        return lambda given, check: run(
            [x.expand(*batch, -1, -1).resolve_conj().contiguous() for x in given], check
        )
    fill: Callable[[Sequence[Tensor], Sequence[Tensor], bool], int | None]
    if spec := spec_on("jacobi" if job in BY_ROTATIONS else "elimination", device, dtype):
        from warpfit.ops.small_linalg import gpu

        fill = gpu.prepare(job, merged, dtype, device, spec)
    elif runs_loops(device):
        from warpfit.ops.small_linalg import cpu

        fill = partial(cpu.run, job, merged)
    else:
        return by_reference
    outputs = [((*batch, *shape), kind) for shape, kind in kinds]

    def by_kernel(given: Sequence[Tensor], check: bool) -> tuple[list[Tensor], int | None]:
        results = [allocate(shape, given[0], kind) for shape, kind in outputs]
        return results, fill(given, results, check)

    return by_kernel


def run_once(job: Job, *inputs: Tensor) -> list[Tensor]:
    """With no check, for a caller that does not keep the plan."""
    layouts, a = [*map(Layout.of, inputs)], inputs[0]
    return prepare(job, layouts, a.dtype, a.device)(inputs, False)[0]
