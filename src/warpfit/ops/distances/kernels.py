"""Tiles of x·y on the tensor cores, each used up while it is still in registers.

Indices past the end repeat the last row, so that only the depth needs a mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpfit.ops.tiles import aligned, tile_count, tile_indices


class Operand(NamedTuple):
    cells: Any  # float16 parts, or float64 values
    norms: Any
    units: Any


class Method(NamedTuple):
    """Constants."""

    parts: Any  # 0 for float64
    careful: Any  # whether the long sum stays outside the tensor cores, which truncate
    depth: Any  # of a step
    one_step: Any  # whether that is the whole depth


class Formula(NamedTuple):
    kind: Any  # this and the next are constants
    noise: Any
    gamma: Any
    constants: Any


@triton.jit(do_not_specialize=["count", "width", "depth"])
def split(
    values: tl.tensor,
    norms: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row's squared norm and, unless PARTS is 0, its float16 parts and their unit."""
    row = tile_indices(tl.program_id(0), ROWS)
    inside = (row < count)[:, None]
    width = aligned(width, 4 if PARTS else 2)
    squares = tl.zeros((ROWS, DEPTH), norms.dtype.element_ty)
    peaks = tl.full((ROWS, DEPTH), 1e-30, norms.dtype.element_ty)
    for step in range(tile_count(width, DEPTH)):
        k = tile_indices(step, DEPTH)[None, :]
        tile = tl.load(values + row[:, None] * width + k, inside & (k < width), 0.0)
        squares, peaks = squares + tile * tile, tl.maximum(peaks, tl.abs(tile))
    tl.store(norms + row, tl.sum(squares, 1), row < count)
    if PARTS:
        # A power of two puts the peak just under float16's largest: the low part has most room.
        exponent = (tl.max(peaks, 1).to(tl.int32, bitcast=True) >> 23) - 14
        tl.store(units + row, (exponent << 23).to(tl.float32, bitcast=True), row < count)
        scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        depth = aligned(depth, 8)
        for step in range(tile_count(depth, DEPTH)):
            k = tile_indices(step, DEPTH)[None, :]
            rest = scale * tl.load(values + row[:, None] * width + k, inside & (k < width), 0.0)
            for part in tl.static_range(PARTS):
                half = rest.to(tl.float16)
                tl.store(
                    parts + (row[:, None] * PARTS + part) * depth + k, half, inside & (k < depth)
                )
                rest -= half.to(tl.float32)


@triton.jit
def _load(
    operand: Operand, row: tl.tensor, step: tl.tensor, depth: tl.tensor, how: Method
) -> tl.tuple:
    """The high and low parts of a tile."""
    k = (tl.arange(0, how.depth) + step * how.depth)[None, :]
    depth = aligned(depth, 8 if how.parts else 2)
    place = operand.cells + row[:, None] * depth * (2 if how.parts == 2 else 1) + k
    high = tl.load(place, k < depth, 0.0)
    return high, tl.load(place + depth, k < depth, 0.0) if how.parts == 2 else high


@triton.jit
def _multiply(left: tl.tuple, right: tl.tuple, total: tl.tensor, how: Method) -> tl.tensor:
    if how.parts == 2:  # tensor cores truncate as they add, so the small terms go first
        total = tl.dot(left[0], right[1].T, tl.dot(left[1], right[0].T, total))
    return tl.dot(left[0], right[0].T, total, "ieee", out_dtype=total.dtype)


@triton.jit
def _products(
    x: Operand,
    y: Operand,
    row: tl.tensor,
    column: tl.tensor,
    held: tl.tuple,
    depth: tl.tensor,
    how: Method,
) -> tl.tensor:
    """`held` is the first step of x. The result still lacks x's units."""
    zeros = tl.zeros((row.shape[0], column.shape[0]), x.norms.dtype.element_ty)
    if how.one_step:
        total = _multiply(held, _load(y, column, 0, depth, how), zeros, how)
    else:
        total = zeros
        for step in range(tile_count(depth, how.depth)):
            left, right = _load(x, row, step, depth, how), _load(y, column, step, depth, how)
            if how.careful:
                total += _multiply(left, right, zeros, how)
            else:
                total = _multiply(left, right, total, how)
    if how.parts:
        total = total * tl.load(y.units + column)[None, :]
    return total


@triton.jit
def _apply(
    products: tl.tensor,
    x: Operand,
    y: Operand,
    row: tl.tensor,
    column: tl.tensor,
    function: Formula,
    how: Method,
) -> tl.tensor:
    KIND: tl.constexpr = function.kind
    value = products * tl.load(x.units + row)[:, None] if how.parts else products
    if KIND == "squared" or KIND == "rbf" or KIND == "ukf":
        norms = tl.load(x.norms + row)[:, None]
        value = tl.load(y.norms + column)[None, :] - 2 * value + norms
        value = tl.where(value < (0.0 if KIND == "squared" else norms * function.noise), 0.0, value)
    if KIND != "squared":
        value *= tl.load(function.gamma + column)[None, :]
    if KIND == "rbf":
        value = tl.exp(-value)
    elif KIND == "ukf":
        value = tl.exp(-tl.load(function.constants + 1) * tl.log(1 + value))
    elif KIND == "sigmoid":
        value = 1 - 2 / (1 + tl.exp(tl.minimum(2 * (value + tl.load(function.constants)), 80.0)))
    elif KIND == "poly":
        base, value = value + tl.load(function.constants), tl.full(value.shape, 1, value.dtype)
        for _ in range(tl.load(function.constants + 1).to(tl.int32)):
            value *= base
    return value


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def nearest(
    x: Operand,
    y: Operand,
    excluded: tl.tensor,
    labels: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    how: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.minimum(tile_indices(tl.program_id(0), ROWS), rows - 1)
    held = _load(x, row, 0, depth, how)
    factor = -2 * tl.load(x.units + row)[:, None] if how.parts else -2
    least = tl.full((ROWS,), float("inf"), x.norms.dtype.element_ty)
    label = tl.zeros((ROWS,), tl.int32)
    for tile in range(tile_count(columns, COLUMNS)):
        column = tile_indices(tile, COLUMNS)
        products = _products(x, y, row, tl.minimum(column, columns - 1), held, depth, how)
        scores = (
            tl.load(y.norms + column, column < columns, float("inf"))[None, :] + factor * products
        )
        if excluded is not None:
            scores = tl.where(
                column[None, :] == tl.load(excluded + row)[:, None], float("inf"), scores
            )
        lowest = tl.min(scores, 1)
        place = tl.min(
            tl.where(scores == lowest[:, None], tl.arange(0, COLUMNS)[None, :], COLUMNS), 1
        )
        label = tl.where(lowest < least, tile * COLUMNS + place, label)
        least = tl.minimum(least, lowest)
    row = tile_indices(tl.program_id(0), ROWS)
    tl.store(labels + row, label, row < rows)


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
    products = _products(x, y, row, column, _load(x, row, 0, depth, how), depth, how)
    values = _apply(products, x, y, row, column, function, how)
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
    held = _load(x, row, 0, depth, how)
    total = tl.zeros((ROWS, OUTPUTS), out.dtype.element_ty)
    for tile in range(tile_count(columns, COLUMNS)):
        across = tile_indices(tile, COLUMNS)
        column = tl.minimum(across, columns - 1)
        values = _apply(
            _products(x, y, row, column, held, depth, how), x, y, row, column, function, how
        )
        place = weights + across[:, None] * outputs + output[None, :]
        right = tl.load(place, (across < columns)[:, None] & wanted, 0.0)
        total = tl.dot(
            values, right, total, "tf32x3" if how.parts else "ieee", out_dtype=total.dtype
        )
    tl.store(
        out + down[:, None] * outputs + output[None, :], total, (down < rows)[:, None] & wanted
    )
