"""Tiles of x·y on the tensor cores, each used up while it is still in registers.

Indices past the end repeat the last row, so that only the depth needs a mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpfit.ops.tiles import aligned, tile_count


class Operand(NamedTuple):
    cells: Any  # high parts, or float64 values
    low: Any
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


@triton.jit
def load_tile(
    operand: Operand,
    row: tl.tensor,
    step: tl.tensor,
    depth: tl.tensor,
    how: Method,
    wanted: tl.tensor = None,
) -> tl.tuple:
    """The high and low parts of a tile. Rows that are not `wanted` are not read."""
    k = (tl.arange(0, how.depth) + step * how.depth)[None, :]
    depth = aligned(depth, 8 if how.parts else 2)
    place, inside = row[:, None] * depth + k, k < depth
    if wanted is not None:
        inside = inside & wanted[:, None]
    high = tl.load(operand.cells + place, inside, 0.0)
    return high, tl.load(operand.low + place, inside, 0.0) if how.parts == 2 else high


@triton.jit
def _multiply(left: tl.tuple, right: tl.tuple, total: tl.tensor, how: Method) -> tl.tensor:
    if how.parts == 2:  # tensor cores truncate as they add, so the small terms go first
        total = tl.dot(left[0], right[1].T, tl.dot(left[1], right[0].T, total))
    return tl.dot(left[0], right[0].T, total, "ieee", out_dtype=total.dtype)


@triton.jit
def tile_products(
    x: Operand,
    y: Operand,
    row: tl.tensor,
    column: tl.tensor,
    held: tl.tuple,
    depth: tl.tensor,
    how: Method,
    wanted: tl.tensor = None,
) -> tl.tensor:
    """`held` is the first step of x, and `wanted` picks columns. The result lacks x's units."""
    zeros = tl.zeros((row.shape[0], column.shape[0]), tl.float32 if how.parts else tl.float64)
    if how.one_step:
        total = _multiply(held, load_tile(y, column, 0, depth, how, wanted), zeros, how)
    else:
        total = zeros
        for step in range(tile_count(depth, how.depth)):
            left = load_tile(x, row, step, depth, how)
            right = load_tile(y, column, step, depth, how, wanted)
            if how.careful:
                total += _multiply(left, right, zeros, how)
            else:
                total = _multiply(left, right, total, how)
    if how.parts:
        total = total * tl.load(y.units + column)[None, :]
    return total


@triton.jit
def apply_function(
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
