"""Tensor times matrix: the one op that reads the whole tensor in a sweep."""

import torch
from torch import Tensor

from warpfit.ops.tiling import add_splits, alignment, ceil_div
from warpfit.ops.ttm import config, reference
from warpfit.runtime.device import card_for
from warpfit.runtime.precision import Precision


def ttm(
    x: Tensor,
    matrix: Tensor,
    precision: Precision,
    *,
    columns_first: bool = False,
    peak: float | None = None,
) -> Tensor:
    """Contract a contiguous `x (before, depth, after)` with `matrix (columns, depth)`.

    The result is `(before, columns, after)`, or `(columns, before, after)` with `columns_first`.
    Passing `peak` promises |x| ≤ peak and |matrix| ≤ 1, which halves the tensor cores' work.
    """
    card = card_for(x)
    if card is None or x.numel() == 0 or matrix.numel() == 0:
        return reference.ttm(x, matrix, columns_first)
    (before, depth, after), columns = x.shape, len(matrix)
    layout = (1, columns, before * after) if columns_first else (before, columns, after)

    def parts(plan: config.Tiles) -> Tensor:
        return x.new_empty(ceil_div(depth, plan.depth * plan.steps), *layout)

    if peak is not None and x.dtype == torch.float32:
        from warpfit.ops.ttm import halves

        halves_plan = config.plan_halves(x.shape, columns, alignment(x), precision, card)
        halves.ttm(x, matrix, out := parts(halves_plan), peak, halves_plan)
    else:
        from warpfit.ops.ttm import gpu

        plan = config.plan(x.shape, columns, x.dtype, precision, card)
        gpu.ttm(x, matrix, out := parts(plan), plan)
    return add_splits(out).view(columns, before, after) if columns_first else add_splits(out)
