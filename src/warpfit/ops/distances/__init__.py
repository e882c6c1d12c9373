"""Distances and kernel functions between two sets of points, which are not empty.

They come from ‖x‖² − 2x·y + ‖y‖², which cancels far from the origin: see `data.frame`.
"""

import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.distances import reference
from warpfit.ops.distances.points import SQUARED, Function, Points
from warpfit.runtime.memory import empty
from warpfit.runtime.precision import Precision


def prepare(values: Tensor, precision: Precision) -> Points:
    """`values` is contiguous, with rows of a multiple of 16 bytes."""
    if spec_for("distances", values) is None:
        return Points(values, torch.einsum("ij,ij->i", values, values), precision)
    from warpfit.ops.distances import gpu

    return gpu.prepare(values, precision)


def nearest(x: Points, y: Points, excluded: Tensor | None = None) -> Tensor:
    """For each x, the int32 index of the first nearest y, other than its `excluded` one."""
    if (spec := spec_for("distances", x.values)) is not None:
        from warpfit.ops.distances import gpu

        return gpu.nearest(x, y, excluded, spec)
    if runs_loops(x.values.device):
        from warpfit.ops.distances import cpu

        return cpu.nearest(x, y, excluded)
    return reference.nearest(x, y, excluded)


def pairwise(
    x: Points,
    y: Points,
    function: Function = SQUARED,
    rows: Tensor | None = None,
    into: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """A row for each x, or each of `rows`. `into` is a matrix and the rows of it to write."""
    out, slots = into or (empty((len(x if rows is None else rows), len(y)), x.values), None)
    if (spec := spec_for("distances", x.values)) is None:
        reference.pairwise(x, y, function, rows, out, slots)
    else:
        from warpfit.ops.distances import gpu

        gpu.pairwise(x, y, function, (rows, None, slots), out, spec)
    return out


def among(x: Points, function: Function, sets: Tensor) -> Tensor:
    """`(sets, size, size)`, within each of up to 65,535 sets of rows."""
    out = empty((*sets.shape, sets.shape[1]), x.values)
    if (spec := spec_for("distances", x.values)) is None:
        reference.among(x, function, sets, out)
    else:
        from warpfit.ops.distances import gpu

        gpu.pairwise(x, x, function, (sets, sets, None), out, spec)
    return out


def combine(x: Points, y: Points, function: Function, weights: Tensor) -> Tensor:
    """`pairwise(x, y, function) @ weights`, without the matrix. `weights` is contiguous."""
    if (spec := spec_for("distances", x.values)) is None:
        return reference.combine(x, y, function, weights)
    from warpfit.ops.distances import gpu

    return gpu.combine(x, y, function, weights, spec)
