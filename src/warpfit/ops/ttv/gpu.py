import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.tiles import aligned, fibre_starts, tile_count, tile_indices
from warpfit.ops.tiling import add_splits, ceil_div
from warpfit.ops.ttv.config import Plan


@triton.jit(do_not_specialize=["columns", "rows", "depth", "after", "steps"])
def _reduce(
    partial: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    after: tl.tensor,
    steps: tl.tensor,
    DEPTH_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    if DEPTH_LAST:
        depth = aligned(depth, VECTOR)
    else:
        rows, after = aligned(rows, VECTOR), aligned(after, VECTOR)
    row_tiles = tile_count(rows, ROWS)
    column = (tl.program_id(0) // row_tiles).to(tl.int64)
    row = tile_indices(tl.program_id(0) % row_tiles, ROWS)
    partial += column * rows * depth

    # A tile is loaded with its contiguous axis last, and summed across threads only at the end.
    if DEPTH_LAST:
        partial += row[:, None] * depth
        wanted = (row < rows)[:, None]
        total = tl.zeros((ROWS, DEPTH), out.dtype.element_ty)
    else:
        partial += fibre_starts(row, depth, after)[None, :]
        wanted = (row < rows)[None, :]
        total = tl.zeros((DEPTH, ROWS), out.dtype.element_ty)
    first_step = tl.program_id(1) * steps
    for step in range(first_step, tl.minimum(first_step + steps, tile_count(depth, DEPTH))):
        k = tile_indices(step, DEPTH)
        k = k[None, :] if DEPTH_LAST else k[:, None]
        tile = tl.load(partial + (k if DEPTH_LAST else k * after), wanted & (k < depth), 0.0)
        # Loaded in the tile's shape, the factor needs no exchange between threads.
        k = tl.broadcast_to(k, tile.shape)
        total += tile * tl.load(factor + column * depth + k, k < depth, 0.0)
    out += (tl.program_id(1).to(tl.int64) * columns + column) * rows
    tl.store(out + row, tl.sum(total, 1 if DEPTH_LAST else 0), row < rows)


def ttv(partial: Tensor, factor: Tensor, plan: Plan) -> Tensor:
    columns, before, depth, after = partial.shape
    splits = ceil_div(depth, plan.depth * plan.steps)
    out = partial.new_empty(splits, columns, before, after)
    _reduce[columns * ceil_div(before * after, plan.rows), splits](
        *(partial, factor, out),
        *(columns, before * after, depth, after, plan.steps),
        DEPTH_LAST=after == 1,
        ROWS=plan.rows,
        DEPTH=plan.depth,
        VECTOR=plan.vector,
        num_warps=plan.warps,
    )
    return add_splits(out)
