import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.observed import Observed
from warpfit.ops.tiles import aligned, fibre_starts, tile_count, tile_indices
from warpfit.ops.tiling import ceil_div
from warpfit.ops.ttm.config import Float64Plan


@triton.jit
def _runs(
    k: tl.tensor, done: tl.tensor, rows: tl.tensor, after: tl.tensor, AROUND: tl.constexpr
) -> tl.tensor:
    """Around the rows, the depth comes in runs that are far apart, so each step finds its own."""
    return fibre_starts(k + done, rows, after) if AROUND else 0


@triton.jit(do_not_specialize=["rows", "columns", "depth", "after", "out_after", "steps"])
def _contract(
    x: tl.tensor,
    mask: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    after: tl.tensor,
    out_after: tl.tensor,
    steps: tl.tensor,
    MISSING: tl.constexpr,
    ONES: tl.constexpr,
    DEPTH_LAST: tl.constexpr,
    AROUND: tl.constexpr,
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
    if AROUND:
        depth, after = aligned(depth, VECTOR), aligned(after, VECTOR)
        place = tl.broadcast_to(row[:, None] * after, (ROWS, DEPTH))
    elif DEPTH_LAST:
        depth = aligned(depth, VECTOR)
        place = row[:, None] * depth + k[None, :]
    else:
        rows, after = aligned(rows, VECTOR), aligned(after, VECTOR)
        place = k[:, None] * after + fibre_starts(row, depth, after)[None, :]
    x += place
    if mask is not None:
        mask += place
    matrix += column[:, None] * all_steps * DEPTH + k[None, :]

    if DEPTH_LAST:
        wanted, k, stride = (row < rows)[:, None], k[None, :], 0 if AROUND else DEPTH
    else:
        wanted, k, stride = (row < rows)[None, :], k[:, None], tl.cast(after, tl.int64) * DEPTH
    # The mask is read a step ahead. That also hides its bytes from the compiler, which fails on a
    # float64 dot that it can trace back to them.
    if mask is not None:
        observed = tl.load(mask + _runs(k, 0, rows, after, AROUND), wanted & (k < depth), 0) != 0

    total = tl.zeros((COLUMNS, ROWS), tl.float64)
    for step in range(tl.minimum(steps, all_steps - first_step)):
        done = tl.cast(step, tl.int64) * DEPTH
        left = depth - done
        tile = tl.load(x + _runs(k, done, rows, after, AROUND), wanted & (k < left), 0.0)
        x += stride
        if MISSING:
            known = tile == tile if mask is None else observed
            tile = known.to(tl.float64) if ONES else tl.where(known, tile, 0.0)
        if mask is not None:
            mask += stride
            ahead = mask + _runs(k, done + DEPTH, rows, after, AROUND)
            observed = tl.load(ahead, wanted & (k < left - DEPTH), 0) != 0
        if DEPTH_LAST:
            tile = tile.T
        total = tl.dot(tl.load(matrix), tile, total, "ieee", out_dtype=tl.float64)
        matrix += DEPTH

    out += tl.program_id(1).to(tl.int64) * rows * columns
    if COLUMNS_LAST:
        inside = (row < rows)[:, None] & (column < columns)[None, :]
        tl.store(out + row[:, None] * columns + column[None, :], total.T, inside)
    else:
        out += column[:, None] * out_after + fibre_starts(row, columns, out_after)[None, :]
        tl.store(out, total, (column < columns)[:, None] & (row < rows)[None, :])


def ttm(
    x: Tensor, matrix: Tensor, out: Tensor, plan: Float64Plan, observed: Observed | None
) -> None:
    depth, after = matrix.shape[1], x.shape[2]
    rows = x.numel() // depth
    splits, _, columns, out_after = out.shape
    padded = pad(matrix, (0, -depth % plan.depth, 0, -columns % plan.columns)).contiguous()
    _contract[ceil_div(rows, plan.rows) * ceil_div(columns, plan.columns), splits](
        *(x, observed and observed.mask, padded, out),
        *(rows, columns, depth, after, out_after, plan.steps),
        MISSING=observed is not None,
        ONES=observed is not None and observed.ones,
        DEPTH_LAST=plan.around or after == 1,
        AROUND=plan.around,
        COLUMNS_LAST=out_after == 1,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        DEPTH=plan.depth,
        VECTOR=plan.vector,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
