"""Run a job on tensors of one type and device, and explain what fails."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import small_linalg
from warpfit.ops.small_linalg.jobs import BY_ROTATIONS, POSITIVE, Job, Shape
from warpfit.products.dispatch import Metadata, layout_of, metadata
from warpfit.runtime.cuda.graph import is_capturing


class LinAlgError(np.linalg.LinAlgError, torch.linalg.LinAlgError):  # type: ignore[misc]
    """Code that catches either library's error catches this."""


def batch_of(job: Job, a: Shape, b: Shape | None = None) -> Shape:
    """The leading axes of the results, once the shapes have been checked."""
    if len(a) < 2 or (job != "svd" and a[-1] != a[-2]):
        wanted = "(..., m, n)" if job == "svd" else "(..., n, n)"
        raise LinAlgError(f"a has shape {(*a,)}, but must be a stack of matrices, {wanted}")
    if b is None:
        return (*a[:-2],)
    shapes, n = f"a has shape {(*a,)} and b has shape {(*b,)}", a[-1]
    remedy = ". For a vector for each matrix, pass b[..., None]" if b == a[:-1] else ""
    if len(b) < 2 or b[-2] != n:
        raise ValueError(f"{shapes}, but b must be ({n},) or (..., {n}, k){remedy}")
    try:
        return (*torch.broadcast_shapes(a[:-2], b[:-2]),)
    except RuntimeError:
        raise ValueError(f"{shapes}, whose leading axes do not broadcast{remedy}") from None


@lru_cache(maxsize=4096)
def _prepare(job: Job, *inputs: Metadata) -> small_linalg.Run:
    layouts, a = [*map(layout_of, inputs)], inputs[0]
    batch_of(job, *(layout.shape for layout in layouts))
    assert a
    return small_linalg.prepare(job, layouts, *a[3:])


def _failure(job: Job, inputs: Sequence[Tensor], first: int) -> LinAlgError:
    own, batch = inputs[0].shape[:-2], batch_of(job, *(x.shape for x in inputs))
    place = np.unravel_index(first, batch)[len(batch) - len(own) :]
    index = ", ".join(str(i % size) for i, size in zip(place, own, strict=True))
    fault = "is not positive definite" if job in POSITIVE else "is singular"
    fault = "has NaN or infinity" if job in BY_ROTATIONS else fault
    if not own:
        return LinAlgError(f"a {fault}")
    return LinAlgError(f"a[{index}] {fault}. With check=False, only such matrices give NaN")


def perform(job: Job, check: bool, *inputs: Tensor) -> list[Tensor]:
    if check and is_capturing(inputs[0].device):
        raise ValueError("the check waits for the GPU, which a graph cannot. Pass check=False")
    results, first = _prepare(job, *map(metadata, inputs))(inputs, check)
    if first is not None:
        raise _failure(job, inputs, first)
    return results
