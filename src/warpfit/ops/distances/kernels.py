"""Kernels that split rows into parts, and that store or weigh a function's values."""

import triton
import triton.language as tl

from warpfit.ops.distances.tiles import (
    Formula,
    Method,
    Operand,
    apply_function,
    load_tile,
    tile_products,
)
from warpfit.ops.tiles import aligned, tile_count, tile_indices


@triton.jit(do_not_specialize=["count", "width", "depth"])
def split(
    values: tl.tensor,
    norms: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    units: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row's squared norm, its float16 parts and their unit. `low` may be None."""
    row = tile_indices(tl.program_id(0), ROWS)
    inside = (row < count)[:, None]
    width = aligned(width, VECTOR)
    squares = tl.zeros((ROWS, DEPTH), norms.dtype.element_ty)
    peaks = tl.full((ROWS, DEPTH), 1e-30, norms.dtype.element_ty)
    for step in range(tile_count(width, DEPTH)):
        k = tile_indices(step, DEPTH)[None, :]
        tile = tl.load(values + row[:, None] * width + k, inside & (k < width), 0.0)
        squares, peaks = squares + tile * tile, tl.maximum(peaks, tl.abs(tile))
    tl.store(norms + row, tl.sum(squares, 1), row < count)
    # A power of two puts the peak just under float16's largest: the low part has most room.
    peak = tl.minimum(tl.max(peaks, 1), 1e38).to(tl.float32)
    exponent = (peak.to(tl.int32, bitcast=True) >> 23) - 14
    tl.store(units + row, (exponent << 23).to(tl.float32, bitcast=True), row < count)
    scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    depth = aligned(depth, 8)
    for step in range(tile_count(depth, DEPTH)):
        k = tile_indices(step, DEPTH)[None, :]
        tile = tl.load(values + row[:, None] * width + k, inside & (k < width), 0.0)
        scaled, place = (scale * tile).to(tl.float32), row[:, None] * depth + k
        half = scaled.to(tl.float16)
        tl.store(high + place, half, inside & (k < depth))
        if low is not None:
            tl.store(
                low + place, (scaled - half.to(tl.float32)).to(tl.float16), inside & (k < depth)
            )


@triton.jit
def _chosen(choice: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    index = tl.minimum(place, count - 1)
    if choice is not None:
        index = tl.load(choice + tl.program_id(1) * count + index)
    return index


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def pairwise(
    x: Operand,
    y: Operand,
    function: Formula,
    choices: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    how: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`choices` are None or indices: of x, of y and of the rows of `out`."""
    columns = aligned(columns, VECTOR)
    # Bands of 16 row tiles go through the columns together, so both operands stay in the cache.
    row_tiles, band = tile_count(rows, ROWS), 16 * tile_count(columns, COLUMNS)
    first, within = tl.program_id(0) // band * 16, tl.program_id(0) % band
    height = tl.minimum(row_tiles - first, 16)
    down = tile_indices(first + within % height, ROWS)
    across = tile_indices(within // height, COLUMNS)
    row, column = _chosen(choices[0], down, rows), _chosen(choices[1], across, columns)
    products = tile_products(x, y, row, column, load_tile(x, row, 0, depth, how), depth, how)
    values = apply_function(products, x, y, row, column, function, how)
    line = tl.program_id(1).to(tl.int64) * rows + _chosen(choices[2], down, rows)
    inside = (down < rows)[:, None] & (across < columns)[None, :]
    tl.store(out + line[:, None] * columns + across[None, :], values, inside)


@triton.jit(do_not_specialize=["rows", "columns", "depth", "outputs"])
def combine(
    x: Operand,
    y: Operand,
    function: Formula,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    outputs: tl.tensor,
    how: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    down, output = tile_indices(tl.program_id(0), ROWS), tile_indices(tl.program_id(1), OUTPUTS)
    row, wanted = tl.minimum(down, rows - 1), (output < outputs)[None, :]
    held = load_tile(x, row, 0, depth, how)
    total = tl.zeros((ROWS, OUTPUTS), out.dtype.element_ty)
    for tile in range(tile_count(columns, COLUMNS)):
        across = tile_indices(tile, COLUMNS)
        column = tl.minimum(across, columns - 1)
        values = apply_function(
            tile_products(x, y, row, column, held, depth, how), x, y, row, column, function, how
        )
        place = weights + across[:, None] * outputs + output[None, :]
        right = tl.load(place, (across < columns)[:, None] & wanted, 0.0)
        total = tl.dot(
            values, right, total, "tf32x3" if how.parts else "ieee", out_dtype=total.dtype
        )
    tl.store(
        out + down[:, None] * outputs + output[None, :], total, (down < rows)[:, None] & wanted
    )
