"""Triton kernels that draw their noise where they use it.

A network's sizes are constants, since they stay for a whole training. Those of the batch and the
population are not.
"""

import triton
import triton.language as tl

from warpfit.ops.tiles import fibre_starts, tile_count, tile_indices

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_UNSPECIALISED = ["first", "pairs", "start", "rows"]


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _seeds(key: tl.tensor, pair: tl.tensor) -> tl.tensor:
    return _mixed(_mixed(tl.load(key).to(tl.uint32)) + pair.to(tl.uint32))


@triton.jit
def _draws(seed: tl.tensor, place: tl.tensor) -> tl.tensor:
    """As in noise.py. Each half of the hash becomes the fraction of a float from 1 to 2."""
    bits = _mixed(seed + place.to(tl.uint32) * 0x9E3779B9)
    uniform = ((bits >> 9) & 0x7FFF80 | 0x3F800040).to(tl.float32, bitcast=True) - 1
    turns = ((bits << 7) & 0x7FFF80 | 0x3F800000).to(tl.float32, bitcast=True)
    angle = turns * 6.283185307179586 - 9.42477796076938
    if _INTERPRETED:
        return tl.sqrt(-2 * tl.log(uniform)) * tl.cos(angle)
    # Triton's own functions are exact, and several times slower. The factor is -2 ln 2.
    return tl.inline_asm_elementwise(
        "{ .reg .f32 r, c; lg2.approx.ftz.f32 r, $1; mul.f32 r, r, 0fBFB17218; "
        "sqrt.approx.ftz.f32 r, r; cos.approx.ftz.f32 c, $2; mul.f32 $0, r, c; }",
        "=f,f,f",
        [uniform, angle],
        tl.float32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _activated(values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        values = tl.maximum(values, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION == "sigmoid":
        values = 1 / (1 + tl.exp(-values))
    elif ACTIVATION == "tanh":
        values = 1 - 2 / (1 + tl.exp(2 * values))
    return values


@triton.jit
def _halves(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Triton's "tf32x3" without its care for infinity, which costs more than the noise."""
    if a.dtype == tl.float64:
        total = tl.dot(a, b, total, "ieee", out_dtype=tl.float64)
    else:
        a, a_low = _halves(a)
        b, b_low = _halves(b)
        small = tl.dot(a, b_low, tl.dot(a_low, b, None, "tf32"), "tf32")
        total += tl.dot(a, b, small, "tf32")
    return total


@triton.jit(do_not_specialize=_UNSPECIALISED)
def spread(
    key: tl.tensor,
    sigma: tl.tensor,
    first: tl.tensor,
    pairs: tl.tensor,
    start: tl.tensor,
    centre: tl.tensor,
    out: tl.tensor,
    cells: tl.tensor,
    ONE_SIGMA: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    pair = tl.program_id(0) % pairs
    cell = tile_indices(tl.program_id(0) // pairs, CELLS)
    inside = cell < cells
    scale = tl.load(sigma) if ONE_SIGMA else tl.load(sigma + start + cell, inside, 0.0)
    shift = scale * _draws(_seeds(key, first + pair), start + cell)
    values = tl.load(centre + cell, inside, 0.0)
    for sign in tl.static_range(2):
        place = (sign * pairs + pair).to(tl.int64) * cells + cell
        tl.store(out + place, _activated(values + (1 - 2 * sign) * shift, ACTIVATION), inside)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def correlate(
    key: tl.tensor,
    sigma: tl.tensor,
    first: tl.tensor,
    pairs: tl.tensor,
    start: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    SQUARED: tl.constexpr,
    PAIRS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) % rows).to(tl.int64)
    cell = tile_indices(tl.program_id(0) // rows, CELLS)
    place = start + row * width + cell
    total = tl.zeros((CELLS, PAIRS), out.dtype.element_ty)
    for step in range(tile_count(pairs, PAIRS)):
        pair = tile_indices(step, PAIRS)
        z = _draws(_seeds(key, first + pair)[None, :], place[:, None]).to(total.dtype)
        weight = tl.load(weights + pair * rows + row, pair < pairs, 0.0)
        total += weight[None, :] * (z * z - 1 if SQUARED else z)
    tl.store(out + row * width + cell, tl.sum(total, 1), cell < width)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def through(
    key: tl.tensor,
    sigma: tl.tensor,
    first: tl.tensor,
    pairs: tl.tensor,
    start: tl.tensor,
    centre: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # A tile's rows run on from one pair into the next, so small batches fill it too.
    half = pairs.to(tl.int64) * rows
    line = tile_indices(tl.program_id(0), ROWS)[:, None]
    row, column, scale = line % rows, tl.arange(0, COLUMNS)[None, :], tl.load(sigma)
    seed = _seeds(key, first + line // rows)
    centre += row * INPUTS
    up = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    if bias is not None:
        up += tl.load(bias + column, column < OUTPUTS, 0.0)
    down = up
    for offset in range(0, INPUTS, DEPTH):
        k = offset + tl.arange(0, DEPTH)
        wanted = (k < INPUTS)[:, None] & (column < OUTPUTS)
        weights = tl.load(weight + column * INPUTS + k[:, None], wanted, 0.0)
        shift = scale * _draws(seed, (start + row * INPUTS).to(tl.uint32) + k[None, :])
        values = tl.load(centre + k[None, :], (k < INPUTS)[None, :], 0.0)
        up = _dot(_activated(values + shift, ACTIVATION), weights, up)
        down = _dot(_activated(values - shift, ACTIVATION), weights, down)
    inside = (line < half) & (column < OUTPUTS)
    tl.store(out + line * OUTPUTS + column, up, inside)
    tl.store(out + (half + line) * OUTPUTS + column, down, inside)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def product(
    key: tl.tensor,
    sigma: tl.tensor,
    first: tl.tensor,
    pairs: tl.tensor,
    start: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    clean: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    AFTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BIASES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`clean` is given if all members share x. Then a pair needs only x times its noise."""
    rows = rows.to(tl.int64) * AFTER
    # Neighbouring programs share a tile of x, and find it in the cache.
    column_tiles, row_tiles = (OUTPUTS + COLUMNS - 1) // COLUMNS, tile_count(rows, ROWS)
    tile = tl.program_id(0) // column_tiles
    pair, row = (tile // row_tiles).to(tl.int64), tile_indices(tile % row_tiles, ROWS)[:, None]
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    seed = _seeds(key, first + pair)
    x += fibre_starts(row, INPUTS, AFTER)
    if clean is None:
        x += pair * rows * INPUTS
    up = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    down = up
    for offset in range(0, INPUTS, DEPTH):
        k = offset + tl.arange(0, DEPTH)
        cell = k[:, None] * OUTPUTS + column if TRANSPOSED else column * INPUTS + k[:, None]
        wanted = (k < INPUTS)[:, None] & (column < OUTPUTS)
        shift = tl.load(sigma + cell, wanted, 0.0) * _draws(seed, start + cell)
        fibres, inside = x + k.to(tl.int64)[None, :] * AFTER, (row < rows) & (k < INPUTS)[None, :]
        values = tl.load(fibres, inside, 0.0)
        if clean is None:
            weights = tl.load(matrix + cell, wanted, 0.0)
            up = _dot(values, weights + shift, up)
            values = tl.load(fibres + pairs * rows * INPUTS, inside, 0.0)
            down = _dot(values, weights - shift, down)
        else:
            up = _dot(values, shift, up)

    place = fibre_starts(row, OUTPUTS, AFTER) + column.to(tl.int64) * AFTER
    inside = (row < rows) & (column < OUTPUTS)
    if clean is not None:
        middle = tl.load(clean + place, inside, 0.0)
        up, down = middle + up, middle - up
    for sign in tl.static_range(2):
        member, total = sign * pairs + pair, down if sign else up
        if bias is not None:
            unit = fibre_starts(row % (BIASES // OUTPUTS), OUTPUTS, AFTER) + column * AFTER
            total += tl.load(bias + member * BIASES + unit, inside, 0.0)
        tl.store(out + member * rows * OUTPUTS + place, _activated(total, ACTIVATION), inside)
