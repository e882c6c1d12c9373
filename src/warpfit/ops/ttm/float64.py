import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.tiles import aligned, fibre_starts, tile_count, tile_indices
from warpfit.ops.tiling import ceil_div
from warpfit.ops.ttm.config import Float64Plan


@triton.jit(do_not_specialize=["rows", "columns", "depth", "after", "out_after", "steps"])
def _contract(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    after: tl.tensor,
    out_after: tl.tensor,
    steps: tl.tensor,
    DEPTH_LAST: tl.constexpr,
    COLUMNS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile of x, so further column tiles find it in the cache.
    column_tiles = tile_count(columns, COLUMNS)
    row = tile_indices(tl.program_id(0) // column_tiles, ROWS)
    column = tile_indices(tl.program_id(0) % column_tiles, COLUMNS)
    first_step, all_steps = tl.program_id(1) * steps, tile_count(depth, DEPTH)
    k = tile_indices(first_step, DEPTH)

    # A tile of x is loaded with its contiguous axis last. The matrix is padded to whole tiles.
    if DEPTH_LAST:
        depth = aligned(depth, VECTOR)
        x += row[:, None] * depth + k[None, :]
    else:
        rows, after = aligned(rows, VECTOR), aligned(after, VECTOR)
        x += k[:, None] * after + fibre_starts(row, depth, after)[None, :]
    matrix += column[:, None] * all_steps * DEPTH + k[None, :]

    total = tl.zeros((COLUMNS, ROWS), tl.float64)
    for step in range(first_step, tl.minimum(first_step + steps, all_steps)):
        in_depth = tile_indices(step, DEPTH) < depth
        if DEPTH_LAST:
            tile = tl.load(x, (row < rows)[:, None] & in_depth[None, :], 0.0).T
            x += DEPTH
        else:
            tile = tl.load(x, in_depth[:, None] & (row < rows)[None, :], 0.0)
            x += tl.cast(after, tl.int64) * DEPTH
        total = tl.dot(tl.load(matrix), tile, total, "ieee", out_dtype=tl.float64)
        matrix += DEPTH

    out += tl.program_id(1).to(tl.int64) * rows * columns
    if COLUMNS_LAST:
        inside = (row < rows)[:, None] & (column < columns)[None, :]
        tl.store(out + row[:, None] * columns + column[None, :], total.T, inside)
    else:
        out += column[:, None] * out_after + fibre_starts(row, columns, out_after)[None, :]
        tl.store(out, total, (column < columns)[:, None] & (row < rows)[None, :])


def ttm(x: Tensor, matrix: Tensor, out: Tensor, plan: Float64Plan) -> None:
    before, depth, after = x.shape
    splits, _, columns, out_after = out.shape
    padded = pad(matrix, (0, -depth % plan.depth, 0, -columns % plan.columns)).contiguous()
    _contract[ceil_div(before * after, plan.rows) * ceil_div(columns, plan.columns), splits](
        *(x, padded, out),
        *(before * after, columns, depth, after, out_after, plan.steps),
        DEPTH_LAST=after == 1,
        COLUMNS_LAST=out_after == 1,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        DEPTH=plan.depth,
        VECTOR=plan.vector,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
