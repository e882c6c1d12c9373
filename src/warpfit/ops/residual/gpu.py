import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.observed import Observed
from warpfit.ops.residual.config import Plan
from warpfit.ops.tiles import aligned, tile_count, tile_indices
from warpfit.ops.tiling import ceil_div


@triton.jit(do_not_specialize=["rank", "slices", "rows", "columns"])
def _squared_error(
    x: tl.tensor,
    mask: tl.tensor,
    filled: tl.tensor,
    outer: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    out: tl.tensor,
    rank: tl.tensor,
    slices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SKIP_NAN: tl.constexpr,
    SUMMED: tl.constexpr,  # the tile's axis that slices' sums run along, or None for one total
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COMPONENTS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    columns = aligned(columns, VECTOR)
    row_tiles, column_tiles = tile_count(rows, ROWS), tile_count(columns, COLUMNS)
    index = (tl.program_id(0) // column_tiles // row_tiles).to(tl.int64)
    row = tile_indices(tl.program_id(0) // column_tiles % row_tiles, ROWS)
    column = tile_indices(tl.program_id(0) % column_tiles, COLUMNS)[None, :]

    # One slice's tile of the model is rebuilt in registers, and never stored.
    model = tl.zeros((ROWS, COLUMNS), outer.dtype.element_ty)
    for step in range(tl.cdiv(rank, COMPONENTS)):
        r = tile_indices(step, COMPONENTS)[:, None]
        left = tl.load(middle + r * rows + row[None, :], (r < rank) & (row < rows)[None, :], 0.0)
        left *= tl.load(outer + r * slices + index, r < rank, 0.0)
        right = tl.load(inner + r * columns + column, (r < rank) & (column < columns), 0.0)
        model = tl.dot(left.T, right, model, "ieee", out_dtype=model.dtype)
    place = (index * rows + row[:, None]) * columns + column
    inside = (row < rows)[:, None] & (column < columns)
    cells = tl.load(x + place, inside, 0.0)
    wide = cells.to(model.dtype)
    known = inside
    if mask is not None:
        known = tl.load(mask + place, inside, 0) != 0
    elif SKIP_NAN:
        known = inside & (cells == cells)
    if SKIP_NAN:
        wide = tl.where(known, wide, model)
    if filled is not None:
        tl.store(filled + place, wide.to(cells.dtype), inside)
    error = wide - model
    if SUMMED is None:
        tl.store(out + tl.program_id(0), tl.sum(error * error))
    else:
        KEPT: tl.constexpr = ROWS if SUMMED == 1 else COLUMNS
        sums = out + tl.program_id(0).to(tl.int64) * 3 * KEPT + tl.arange(0, KEPT)
        tl.store(sums, tl.sum(error * error, SUMMED))
        tl.store(sums + KEPT, tl.sum(tl.where(known, wide * wide, 0.0), SUMMED))
        tl.store(sums + 2 * KEPT, tl.sum(known.to(tl.int32), SUMMED).to(model.dtype))


def residual(
    x: Tensor,
    outer: Tensor,
    middle: Tensor,
    inner: Tensor,
    observed: Observed | None,
    filled: Tensor | None,
    axis: int | None,
    plan: Plan,
) -> Tensor:
    slices, rows, columns = x.shape
    tiles = slices, ceil_div(rows, plan.rows), ceil_div(columns, plan.columns)
    each = () if axis is None else (3, plan.columns if axis == 2 else plan.rows)
    out = outer.new_empty(*tiles, *each)
    _squared_error[(math.prod(tiles),)](
        *(x, observed and observed.mask, filled, outer, middle, inner, out),
        *(len(outer), slices, rows, columns),
        SKIP_NAN=observed is not None,
        SUMMED=None if axis is None else int(axis != 2),
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        COMPONENTS=plan.components,
        VECTOR=plan.vector,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
    if axis is None:
        return out.double().sum()
    sums = out.sum([other for other in range(3) if other != axis], dtype=torch.float64)
    return sums.transpose(0, 1).flatten(1)[:, : x.shape[axis]] if axis else sums.sum(2).T
