"""Kernels that look for near points. Most far ones can be told from the high parts alone."""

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

_ROUNDING = tl.constexpr(2.0**-20)  # of a squared distance in float32, over the squared norms
_UNDERFLOW = tl.constexpr(1e-30)
_LAST_KEY = tl.constexpr(2**31 - 1)


@triton.jit
def _doubt(depth: tl.tensor) -> tl.tensor:
    """The most that high parts put 2x·y out, over ‖x‖‖y‖: by their 11 bits, and by their sum."""
    return 1.01 * 2.0**-9 + depth.to(tl.float32) * 2.0**-22


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def screen(
    x: Operand,
    y: Operand,
    lengths: tl.tensor,
    labels: tl.tensor,
    doubtful: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    how: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Label each row from the high parts, and list those whose two best are too near a tie.

    It ranks lower bounds on the squared distances. A key is such a bound's leading bits and then
    its column, so one integer minimum finds both. `y` is padded to whole tiles.
    """
    down = tile_indices(tl.program_id(0), ROWS)
    row = tl.minimum(down, rows - 1)
    held, own = load_tile(x, row, 0, depth, how), tl.load(x.norms + row).to(tl.float32)
    factor, doubt = -2 * tl.load(x.units + row)[:, None], _doubt(depth) * tl.sqrt(own)
    best, second = tl.full((ROWS,), _LAST_KEY, tl.int32), tl.full((ROWS,), _LAST_KEY, tl.int32)
    label = tl.zeros((ROWS,), tl.int32)
    for tile in range(tile_count(columns, COLUMNS)):
        column = tile_indices(tile, COLUMNS)
        bounds = tl.load(y.norms + column)[None, :] + own[:, None]
        bounds -= doubt[:, None] * tl.load(lengths + column)[None, :]
        bounds += factor * tile_products(x, y, row, column, held, depth, how)
        keys = bounds.to(tl.int32, bitcast=True) & -COLUMNS | tl.arange(0, COLUMNS)[None, :]
        lowest = tl.min(keys, 1)
        # Counted from just above the lowest, that one wraps round to be the highest.
        gaps = (keys - (lowest + 1)[:, None]).to(tl.uint32, bitcast=True)
        runner_up = tl.min(gaps, 1).to(tl.int32, bitcast=True) + lowest + 1
        second = tl.minimum(tl.minimum(second, runner_up), tl.maximum(best, lowest))
        label = tl.where(lowest < best, tile * COLUMNS + (lowest & COLUMNS - 1), label)
        best = tl.minimum(best, lowest)
    label = tl.minimum(label, columns - 1)  # where all overflow
    tl.store(labels + down, label, down < rows)

    least, rival = best.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True)
    length = tl.load(lengths + label)
    margin = 2 * doubt * length + _ROUNDING * (own + length * length) + _UNDERFLOW
    is_clear = rival - least > margin + tl.abs(rival) * (COLUMNS * 2.0**-21)
    listed = (~is_clear & (down < rows)).to(tl.int32)
    first = tl.atomic_add(count, tl.sum(listed).to(tl.int64), sem="relaxed")
    tl.store(doubtful + first + tl.cumsum(listed) - 1, down, listed != 0)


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


@triton.jit(do_not_specialize=["rows", "columns", "depth", "rough_depth"])
def closer(
    x: Operand,
    rough: Operand,
    squared: Formula,
    chosen: tl.tensor,
    closest: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    rough_depth: tl.tensor,
    how: Method,
    roughly: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A sample is read whole only if its high part leaves a chance that a chosen one is closer."""
    down, across = tile_indices(tl.program_id(1), ROWS), tile_indices(tl.program_id(0), COLUMNS)
    row, column = tl.load(chosen + tl.minimum(down, rows - 1)), tl.minimum(across, columns - 1)
    limit = tl.load(closest + column)
    own = tl.load(x.norms + row).to(tl.float32)[:, None]
    norms = tl.load(x.norms + column).to(tl.float32)[None, :]
    held = load_tile(rough, row, 0, rough_depth, roughly)
    products = tile_products(rough, rough, row, column, held, rough_depth, roughly)
    bounds = (own + norms) * (1 - _ROUNDING) - 2 * tl.load(rough.units + row)[:, None] * products
    bounds -= _doubt(rough_depth) * tl.sqrt(own) * tl.sqrt(norms) + _UNDERFLOW
    wanted = tl.min(bounds, 0) < limit

    products = tile_products(
        x, x, row, column, load_tile(x, row, 0, depth, how), depth, how, wanted
    )
    squares = apply_function(products, x, x, row, column, squared, how)
    squares = tl.where(wanted[None, :], tl.minimum(squares, limit[None, :]), limit[None, :])
    inside = (down < rows)[:, None] & (across < columns)[None, :]
    tl.store(out + down[:, None] * columns + across[None, :], squares, inside)
