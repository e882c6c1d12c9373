import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.residual.config import Plan
from warpfit.ops.tiles import aligned, tile_indices
from warpfit.ops.tiling import ceil_div


@triton.jit(do_not_specialize=["rank", "outer_size", "middle_size", "rows", "columns"])
def _squared_error(
    x: tl.tensor,
    outer: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    out: tl.tensor,
    rank: int,
    outer_size: int,
    middle_size: int,
    rows: int,
    columns: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COMPONENTS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    columns = aligned(columns, VECTOR)
    column_tiles = tl.cdiv(columns, COLUMNS)
    row = tile_indices(tl.program_id(0) // column_tiles, ROWS)[:, None]
    column = tile_indices(tl.program_id(0) % column_tiles, COLUMNS)[None, :]
    cells = tl.load(x + row * columns + column, (row < rows) & (column < columns), 0.0)

    # The model's tile is rebuilt on the tensor cores and never stored.
    outer += row // middle_size
    middle += row % middle_size
    model = tl.zeros((ROWS, COLUMNS), tl.float64)
    for first in range(0, rank, COMPONENTS):
        r = (first + tl.arange(0, COMPONENTS)).to(tl.int64)
        wanted = (row < rows) & (r < rank)[None, :]
        left = tl.load(outer + r[None, :] * outer_size, wanted, 0.0)
        left *= tl.load(middle + r[None, :] * middle_size, wanted, 0.0)
        wanted = (r < rank)[:, None] & (column < columns)
        right = tl.load(inner + r[:, None] * columns + column, wanted, 0.0)
        model = tl.dot(left, right, model, "ieee", out_dtype=tl.float64)
    error = cells.to(tl.float64) - model
    tl.store(out + tl.program_id(0), tl.sum(error * error))


def residual(x: Tensor, outer: Tensor, middle: Tensor, inner: Tensor, plan: Plan) -> Tensor:
    outer_size, middle_size, columns = x.shape
    rows = outer_size * middle_size
    out = outer.new_empty(ceil_div(rows, plan.rows) * ceil_div(columns, plan.columns))
    _squared_error[(len(out),)](
        *(x, outer, middle, inner, out),
        *(len(outer), outer_size, middle_size, rows, columns),
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        COMPONENTS=plan.components,
        VECTOR=plan.vector,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
    return out.sum()
