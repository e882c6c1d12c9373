"""The squared distance from a tensor to a model, summed cell by cell.

The model is rebuilt in the type of its weights or core: float64, or for float32 data also float32.
With `observed`, missing cells are left out.

With an `axis`, the result is `(3, size)`: for each slice along it, that distance, the data's own
squares, and the number of its cells.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.multilinear import Matrices
from warpfit.ops.observed import Observed
from warpfit.ops.reconstruct import tucker_halves
from warpfit.ops.residual import config, reference
from warpfit.ops.tiling import around


def residual(
    x: Tensor,
    weights: Tensor,
    factors: Sequence[Tensor],
    observed: Observed | None = None,
    axis: int | None = None,
) -> Tensor:
    """For a CP model of `weights (rank,)` and `factors (rank, size)`. The rank may be 0."""
    first, stop = config.three_groups(x.shape)
    rows = [factor.to(weights.dtype) for factor in factors]
    groups = ([weights[:, None], *rows[:first]], rows[first:stop], rows[stop:])
    view = around(x.shape, first, stop)
    return _of_three(x, [*map(khatri_rao, groups)], view, observed, None, axis)


def tucker_residual(
    x: Tensor,
    core: Tensor,
    factors: Matrices,
    observed: Observed | None = None,
    filled: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """For a `core` and float64 `factors (rank, size)`.

    `filled`, which is like `x`, takes its cells with the model in the missing ones.
    """
    parts = []
    # The halves are small, and in float32 PyTorch may have been told to multiply them as TF32.
    for part, *halves in tucker_halves(core.double(), factors, x.shape):
        left, right = (half.to(core.dtype) for half in halves)
        groups = [left.new_ones(len(left), 1), left, right]
        view = (1, left.shape[1], right.shape[1])
        out = None if filled is None else filled[part].view(view)
        own = observed and observed.along(part)
        parts.append(_of_three(x[part], groups, view, own, out, axis))
    return torch.cat(parts, 1) if axis == 0 else sum(parts[1:], parts[0])


def _of_three(
    x: Tensor,
    factors: list[Tensor],
    view: Sequence[int],
    observed: Observed | None,
    filled: Tensor | None,
    axis: int | None,
) -> Tensor:
    """The axes of `x` merge into the three of `view`."""
    outer, middle, inner = (factor.contiguous() for factor in factors)

    def sums(group: int | None) -> Tensor:
        arguments = (x.view(view), outer, middle, inner, observed, filled, group)
        if spec_for("residual", x) is None:
            return reference.residual(*arguments)
        from warpfit.ops.residual import gpu

        writes = filled is not None or group is not None
        plan = config.plan(tuple(view), x.itemsize, observed is not None, writes)
        return gpu.residual(*arguments, plan)

    if axis is None:
        return sums(None)
    before, size, _ = around(x.shape, axis, axis + 1)
    group = next(g for g in range(3) if before * size <= math.prod(view[: g + 1]))
    return sums(group).reshape(3, before // math.prod(view[:group]), size, -1).sum((1, 3))
