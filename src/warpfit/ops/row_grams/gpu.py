from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.row_grams.config import WARPS, Plan
from warpfit.ops.row_grams.marks import Marks
from warpfit.ops.sums import add_parts
from warpfit.ops.tiling import WARP, ceil_div
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("row_grams.cu")


def row_grams(
    marks: Marks,
    outer: Tensor | None,
    inner: Tensor,
    grams: Tensor,
    constant: Sequence[int],
    rounding: tuple[float, float],
    plan: Plan,
) -> Tensor:
    (models, rank, length), (slices, fibres, words) = inner.shape, marks.words.shape
    shares, slots = plan.table_row(inner.itemsize)
    module = rtc.module(
        _SOURCE,
        plan.spec,
        REAL=rtc.C_TYPES[inner.dtype],
        WIDE=int(inner.dtype == torch.float64),
        COARSE=0,
        BANDS=plan.bands,
        SHARES=shares,
        SLOTS=slots,
        WARPS=WARPS,
        OUTER=int(outer is not None),
    )
    rows = length + 1 + fibres
    table = inner.new_empty(models, rows, shares, slots)
    module.launch(
        "tabulate",
        (ceil_div(models * rows * 8, WARP * WARPS),),
        (WARP * WARPS,),
        *(inner.contiguous(), 0 if outer is None else outer.contiguous(), table),
        *(models, rank, length, fibres),
    )
    parts = grams.new_empty(plan.splits, models, slices, rank, rank)

    def summed(earlier: Tensor | int) -> Tensor:
        module.launch(
            "row_grams",
            (ceil_div(plan.splits * models * slices, WARPS),),
            (WARP * WARPS,),
            *(marks.words, marks.of_missing, table, grams, earlier, parts),
            *(plan.splits, models, slices, fibres, words, length, rank, plan.run, grams.stride(0)),
            *(sum(1 << mode for mode in modes) for modes in (marks.modes, constant)),
            *rounding,
        )
        return add_parts(parts, plan.spec)

    return summed(summed(0))
