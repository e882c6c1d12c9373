"""Distances and kernel functions between two sets of points, which are not empty.

They come from ‖x‖² − 2x·y + ‖y‖², which cancels far from the origin: see `data.operands.frame`.
"""

import torch
from torch import Tensor

from warpfit.ops.dispatch import can_capture, runs_loops, spec_for
from warpfit.ops.distances import config, narrow, reference
from warpfit.ops.distances.points import LOOP_KINDS, SQUARED, Function, Points
from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.memory import empty
from warpfit.runtime.precision import Precision

_MOST_LABELS = 1 << 24  # that a CPU's loop can count


def _spec_for(*points: Points) -> DeviceSpec | None:
    """If Triton's kernels serve."""
    return None if any(x.is_sparse for x in points) else spec_for("distances", points[0].norms)


def _runs_loops(x: Points, y: Points) -> bool:
    return runs_loops(x.norms.device) and not (x.is_sparse or y.is_sparse)


def has_loops(x: Points, function: Function) -> bool:
    """Whether a CPU's compiled loops compute the function among these points."""
    return _runs_loops(x, x) and function.kind in LOOP_KINDS


def can_replay(x: Points) -> bool:
    """Whether steps on `x` may be graphs. The host takes part in those on sparse rows."""
    return not x.is_sparse and can_capture(x.norms.device)


def prepare(values: Rows, precision: Precision) -> Points:
    """Dense `values` are contiguous, with rows of a multiple of 16 bytes. Sparse are float64."""
    if isinstance(values, SparseRows):
        return Points(values, values.row_sums(values.values.square()), precision)
    if spec_for("distances", values) is not None:
        from warpfit.ops.distances import gpu

        return gpu.prepare(values, precision)
    if runs_loops(values.device):
        from warpfit.ops.distances import cpu

        return Points(values, cpu.norms(values), precision)
    return Points(values, torch.einsum("ij,ij->i", values, values), precision)


def prepare_for(x: Points, centres: Tensor) -> Points:
    """Dense rows that meet only `x`. If that is sparse, they need no parts."""
    if x.is_sparse and not centres.is_cpu:
        return Points(centres, centres.square().sum(1), x.precision)
    return prepare(centres, x.precision)


def nearest(x: Points, y: Points, excluded: Tensor | None = None) -> Tensor:
    """For each x, the int32 index of the first nearest y, other than its `excluded` one."""
    spec = None if x.is_sparse or excluded is not None else spec_for("narrow_search", x.norms)
    if spec and x.low is not None and config.is_shallow(len(y), x.values.shape[1]):
        return narrow.by_tensor_cores(x, y, spec)
    if spec and config.is_narrow(len(y), x.values.shape[1], x.norms.itemsize):
        return narrow.by_threads(x, y, spec)
    if spec := _spec_for(x, y):
        from warpfit.ops.distances import gpu

        return gpu.nearest(x, y, excluded, spec)
    if _runs_loops(x, y) and excluded is None and len(y) <= _MOST_LABELS:
        from warpfit.ops.distances import cpu

        return cpu.nearest(x, y)
    return reference.nearest(x, y, excluded)


def pairwise(
    x: Points,
    y: Points,
    function: Function = SQUARED,
    rows: Tensor | None = None,
    into: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """A row for each x, or each of `rows`. `into` is a matrix and the rows of it to write."""
    out, slots = into or (empty((len(x if rows is None else rows), len(y)), x.norms), None)
    if spec := _spec_for(x, y):
        from warpfit.ops.distances import gpu

        gpu.pairwise(x, y, function, (rows, None, slots), out, spec)
    elif has_loops(x, function) and not y.is_sparse:
        from warpfit.ops.distances import cpu

        cpu.pairwise(x, y, function, rows, out, slots)
    else:
        reference.pairwise(x, y, function, rows, out, slots)
    return out


def closer(x: Points, rows: Tensor, closest: Tensor) -> Tensor:
    """The squared distances from a few `rows` to each x, or that one's `closest` if it is less.

    The squared norms must fit a float32, as they do in the frame around `x`.
    """
    if (spec := _spec_for(x)) and len(rows) <= config.MOST_CANDIDATES:
        from warpfit.ops.distances import gpu

        return gpu.closer(x, rows, closest, spec)
    return pairwise(x, x, rows=rows).clamp_(max=closest)


def among(x: Points, function: Function, sets: Tensor) -> Tensor:
    """`(sets, size, size)`, within each of up to 65,535 sets of dense rows."""
    out = empty((*sets.shape, sets.shape[1]), x.values)
    if spec := _spec_for(x):
        from warpfit.ops.distances import gpu

        gpu.pairwise(x, x, function, (sets, sets, None), out, spec)
    elif has_loops(x, function):
        from warpfit.ops.distances import cpu

        cpu.among(x, function, sets, out)
    else:
        reference.among(x, function, sets, out)
    return out


def combine(x: Points, y: Points, function: Function, weights: Tensor) -> Tensor:
    """`pairwise(x, y, function) @ weights`, without the matrix. `weights` is contiguous."""
    if (spec := _spec_for(x, y)) is None:
        return reference.combine(x, y, function, weights)
    from warpfit.ops.distances import gpu

    return gpu.combine(x, y, function, weights, spec)
