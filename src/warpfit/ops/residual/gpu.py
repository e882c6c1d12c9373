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
    if mask is not None:
        wide = tl.where(tl.load(mask + place, inside, 0) != 0, wide, model)
    elif SKIP_NAN:
        wide = tl.where(cells == cells, wide, model)
    if filled is not None:
        tl.store(filled + place, wide.to(cells.dtype), inside)
    error = wide - model
    tl.store(out + tl.program_id(0), tl.sum(error * error))


def residual(
    x: Tensor,
    outer: Tensor,
    middle: Tensor,
    inner: Tensor,
    observed: Observed | None,
    filled: Tensor | None,
    plan: Plan,
) -> Tensor:
    slices, rows, columns = x.shape
    out = outer.new_empty(slices * ceil_div(rows, plan.rows) * ceil_div(columns, plan.columns))
    _squared_error[(len(out),)](
        *(x, observed and observed.mask, filled, outer, middle, inner, out),
        *(len(outer), slices, rows, columns),
        SKIP_NAN=observed is not None,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        COMPONENTS=plan.components,
        VECTOR=plan.vector,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
    return out.double().sum()
