import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.gram.config import Plan
from warpfit.ops.tiles import aligned, fibre_starts, tile_count, tile_indices
from warpfit.ops.tiling import add_splits, ceil_div


@triton.jit
def _load_fibres(
    x: tl.tensor,
    index: tl.tensor,
    size: tl.tensor,
    fibre: tl.tensor,
    fibres: tl.tensor,
    after: tl.tensor,
    MODE_LAST: tl.constexpr,
) -> tl.tensor:
    """A tile `(index, fibre)` of the unfolding, loaded with its contiguous axis last."""
    if MODE_LAST:
        inside = (fibre < fibres)[:, None] & (index < size)[None, :]
        tile = tl.load(x + fibre[:, None] * size + index[None, :], inside, 0.0).T
    else:
        place = index[:, None] * after + fibre_starts(fibre, size, after)[None, :]
        tile = tl.load(x + place, (index < size)[:, None] & (fibre < fibres)[None, :], 0.0)
    return tile


@triton.jit(do_not_specialize=["rows", "columns", "fibres", "after", "steps"])
def _cross(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    fibres: tl.tensor,
    after: tl.tensor,
    steps: tl.tensor,
    ARITHMETIC: tl.constexpr,
    MODE_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    if MODE_LAST:
        rows = aligned(rows, VECTOR)
    else:
        fibres, after = aligned(fibres, VECTOR), aligned(after, VECTOR)
    column_tiles = tile_count(columns, COLUMNS)
    row = tile_indices(tl.program_id(0) // column_tiles, ROWS)
    column = tile_indices(tl.program_id(0) % column_tiles, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    for step in range(steps):
        fibre = tile_indices(tl.program_id(1) * steps + step, DEPTH)
        left = _load_fibres(x, row, rows, fibre, fibres, after, MODE_LAST)
        right = _load_fibres(y, column, columns, fibre, fibres, after, MODE_LAST)
        total = tl.dot(left, right.T, total, ARITHMETIC, out_dtype=total.dtype)
    out += (tl.program_id(1).to(tl.int64) * rows + row[:, None]) * columns + column[None, :]
    tl.store(out, total, (row < rows)[:, None] & (column < columns)[None, :])


def gram(x: Tensor, y: Tensor, plan: Plan) -> Tensor:
    before, rows, after = x.shape
    columns = y.shape[1]
    splits = ceil_div(before * after, plan.depth * plan.steps)
    out = x.new_empty(splits, rows, columns)
    _cross[ceil_div(rows, plan.rows) * ceil_div(columns, plan.columns), splits](
        *(x, y, out),
        *(rows, columns, before * after, after, plan.steps),
        ARITHMETIC=plan.arithmetic,
        MODE_LAST=after == 1,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        DEPTH=plan.depth,
        VECTOR=plan.vector,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
    return add_splits(out)
