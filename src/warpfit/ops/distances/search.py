"""Kernels that look for near points, at full accuracy. `screen.py` may leave them only a few."""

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
from warpfit.ops.tiles import tile_count, tile_indices


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def nearest(
    x: Operand,
    y: Operand,
    excluded: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    labels: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    how: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Label all the rows, or the first `count` that are `chosen`."""
    if count is not None:
        rows = tl.load(count)
    for band in range(
        tl.program_id(0), tl.cdiv(rows.to(tl.int64), ROWS).to(tl.int32), tl.num_programs(0)
    ):
        down = tile_indices(band, ROWS)
        row = tl.minimum(down, rows - 1)
        if chosen is not None:
            row = tl.load(chosen + row)
        held = load_tile(x, row, 0, depth, how)
        factor = -2 * tl.load(x.units + row)[:, None] if how.parts else -2
        least = tl.full((ROWS,), float("inf"), x.norms.dtype.element_ty)
        label = tl.zeros((ROWS,), tl.int32)
        for tile in range(tile_count(columns, COLUMNS)):
            column = tile_indices(tile, COLUMNS)
            products = tile_products(x, y, row, tl.minimum(column, columns - 1), held, depth, how)
            norms = tl.load(y.norms + column, column < columns, float("inf"))
            scores = norms[None, :] + factor * products
            if excluded is not None:
                is_barred = column[None, :] == tl.load(excluded + row)[:, None]
                scores = tl.where(is_barred, float("inf"), scores)
            lowest = tl.min(scores, 1)
            places = tl.where(scores == lowest[:, None], tl.arange(0, COLUMNS)[None, :], COLUMNS)
            label = tl.where(lowest < least, tile * COLUMNS + tl.min(places, 1), label)
            least = tl.minimum(least, lowest)
        tl.store(labels + row, label, down < rows)


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def closer(
    x: Operand,
    squared: Formula,
    candidates: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    how: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Lower `out` to the squared distances from the `candidates` to the first `count` `chosen`."""
    down, listed = tile_indices(tl.program_id(1), ROWS), tl.load(count)
    row = tl.load(candidates + tl.minimum(down, rows - 1))
    held = load_tile(x, row, 0, depth, how)
    for tile in range(tl.program_id(0), tl.cdiv(listed, COLUMNS).to(tl.int32), tl.num_programs(0)):
        across = tile_indices(tile, COLUMNS)
        column = tl.load(chosen + tl.minimum(across, listed - 1))
        products = tile_products(x, x, row, column, held, depth, how)
        squares = apply_function(products, x, x, row, column, squared, how)
        place = out + down[:, None] * columns + column[None, :]
        inside = (down < rows)[:, None] & (across < listed)[None, :]
        tl.store(place, tl.minimum(squares, tl.load(place, inside, 0.0)), inside)
