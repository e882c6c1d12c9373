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

    if x.dtype == torch.float32:
        from warpfit.ops.ttm import float32

        plan = config.plan_float32(x.shape, columns, alignment(x), precision, bool(peak), card)
        float32.ttm(x, matrix, out := parts(plan), peak or 0, plan)
    else:
        from warpfit.ops.ttm import float64

        wide_plan = config.plan_float64(x.shape, columns, card)
        float64.ttm(x, matrix, out := parts(wide_plan), wide_plan)
    return add_splits(out).view(columns, before, after) if columns_first else add_splits(out)
