"""Searches among the high parts alone, which list the samples that rounding leaves in doubt.

High parts put 2x·y out by at most a small multiple of ‖x‖‖y‖. Taking that off gives a lower bound
on each squared distance, and adding it an upper one.
"""

import triton
import triton.language as tl

from warpfit.ops.distances.tiles import Method, Operand, load_tile, tile_products
from warpfit.ops.tiles import aligned, tile_count, tile_indices

EXTRA = tl.constexpr(16)  # the least depth of a product
_ROUNDING = tl.constexpr(2.0**-19)  # of a squared distance in float32, over the squared norms
_UNDERFLOW = tl.constexpr(1e-30)
_WEIGHT, _MOST = tl.constexpr(2.0**14), tl.constexpr(6e4)  # of an extra term, in float16
_LAST_KEY = tl.constexpr(0x7E000000)


@triton.jit
def _doubt(depth: tl.tensor) -> tl.tensor:
    """That multiple: for the parts' 11 bits, and for their sum."""
    return 1.01 * 2.0**-9 + depth.to(tl.float32) * 2.0**-22


@triton.jit
def _list(samples: tl.tensor, is_listed: tl.tensor, doubtful: tl.tensor, count: tl.tensor) -> None:
    flags = is_listed.to(tl.int32)
    found = tl.sum(flags)
    if found > 0:
        first = tl.atomic_add(count, found.to(tl.int64), sem="relaxed")
        tl.store(doubtful + first + tl.cumsum(flags) - 1, samples, is_listed)


@triton.jit
def _reach(largest: tl.tensor) -> tl.tensor:
    """A power of two above the length whose square is the `largest`."""
    length = tl.sqrt(tl.minimum(tl.maximum(tl.load(largest), 1e-18), 1e36).to(tl.float32))
    return ((length.to(tl.int32, bitcast=True) >> 23) + 1 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _extra_terms(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    k = tl.arange(0, EXTRA)[None, :]
    terms = tl.where(k == 0, a[:, None], tl.where(k == 1, b[:, None], 0.0))
    terms = tl.where(k == 2, c[:, None], tl.where(k == 3, d[:, None], terms))
    return tl.minimum(terms, _MOST).to(tl.float16)


@triton.jit(do_not_specialize=["count", "depth"])
def augment(
    y: Operand,
    largest: tl.tensor,
    cells: tl.tensor,
    extra: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Minus the centres over their reach, and extra terms with which a product is the whole bound.

    Those are the squared norm in two parts, a constant, and the length. Rows past the end are far.
    """
    row, reach = tile_indices(tl.program_id(0), ROWS), _reach(largest)
    inside, depth = row < count, aligned(depth, 8)
    scale = -tl.load(y.units + row, inside, 0.0)[:, None] / reach
    for step in range(tile_count(depth, DEPTH)):
        k = tile_indices(step, DEPTH)[None, :]
        high = tl.load(y.cells + row[:, None] * depth + k, inside[:, None] & (k < depth), 0.0)
        tl.store(cells + row[:, None] * depth + k, (scale * high).to(tl.float16), k < depth)
    norms = (tl.load(y.norms + row, inside, 0.0) / (reach * reach)).to(tl.float32)
    length = tl.sqrt(norms) + tl.sqrt(depth.to(tl.float32)) * 2.0**-14  # small cells underflow
    first = tl.where(inside, (norms * _WEIGHT).to(tl.float16).to(tl.float32), _MOST)
    second = tl.where(inside, norms * _WEIGHT - first, 0.0)
    terms = _extra_terms(first, second, tl.where(inside, _WEIGHT, _MOST), length)
    tl.store(extra + row[:, None] * EXTRA + tl.arange(0, EXTRA)[None, :], terms)


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def nearest(
    x: Operand,
    y: Operand,
    extra: tl.tensor,
    largest: tl.tensor,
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
    """Label each row, and list those whose second bound is too near the first. `y` is augmented.

    The tensor cores give each bound over twice the row's unit and the reach. A key is its leading
    bits and then its column, so one integer minimum finds both.
    """
    down = tile_indices(tl.program_id(0), ROWS)
    row, reach = tl.minimum(down, rows - 1), _reach(largest)
    held, units = load_tile(x, row, 0, depth, how), 2 * tl.load(x.units + row)
    own = (tl.load(x.norms + row) / units / units).to(tl.float32)
    ratio = tl.minimum(reach / _WEIGHT, units * 2.0**16) / units
    offset, doubt = own * (units / reach / _WEIGHT), _doubt(depth) * tl.sqrt(own)
    terms = _extra_terms(ratio, ratio, offset, -doubt)
    best, second = tl.full((ROWS,), _LAST_KEY, tl.int32), tl.full((ROWS,), _LAST_KEY, tl.int32)
    label = tl.zeros((ROWS,), tl.int32)
    for tile in range(tile_count(columns, COLUMNS)):
        column = tile_indices(tile, COLUMNS)
        theirs = tl.load(extra + column[:, None] * EXTRA + tl.arange(0, EXTRA)[None, :])
        bounds = tl.dot(terms, theirs.T, tile_products(x, y, row, column, held, depth, how))
        if not how.one_step:  # or ptxas 12.9 takes the sums' bits for the zeros that they began as
            bounds = tl.maximum(bounds, 0.0)
        keys = bounds.to(tl.int32, bitcast=True) & -COLUMNS | tl.arange(0, COLUMNS)[None, :]
        lowest = tl.min(keys, 1)
        # Counted from just above the lowest, that one wraps round to be the highest.
        gaps = (keys - (lowest + 1)[:, None]).to(tl.uint32, bitcast=True)
        runner_up = tl.min(gaps, 1).to(tl.int32, bitcast=True) + lowest + 1
        second = tl.minimum(tl.minimum(second, runner_up), tl.maximum(best, lowest))
        label = tl.where(lowest < best, tile * COLUMNS + (lowest & COLUMNS - 1), label)
        best = tl.minimum(best, lowest)
    tl.store(labels + down, label, down < rows)

    least, rival = best.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True)
    length = tl.load(extra + label.to(tl.int64) * EXTRA + 3).to(tl.float32)
    norms = (offset + ratio * (length * length + 2.0**-16)) * _WEIGHT
    margin = 2 * doubt * length + norms * _ROUNDING + tl.abs(rival) * (COLUMNS * 2.0**-21)
    in_range = tl.maximum(tl.maximum(ratio, offset), reach * 1e-12) < _MOST
    is_clear = (rival - least > margin) & in_range & (label < columns)
    _list(down, ~is_clear & (down < rows), doubtful, count)


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def closer(
    x: Operand,
    candidates: tl.tensor,
    closest: tl.tensor,
    out: tl.tensor,
    doubtful: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    how: Method,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """List the rows that one of the `candidates` may be nearer to than their `closest`.

    Each candidate's row of `out` becomes a copy of that.
    """
    down = tile_indices(tl.program_id(0), ROWS)
    row = tl.minimum(down, rows - 1)
    held, limit = load_tile(x, row, 0, depth, how), tl.load(closest + row)
    for candidate in range(columns):
        tl.store(out + tl.cast(candidate, tl.int64) * rows + down, limit, down < rows)
    own, factor = tl.load(x.norms + row).to(tl.float32), -2 * tl.load(x.units + row)
    column = tl.load(candidates + tl.minimum(tl.arange(0, COLUMNS), columns - 1))
    theirs = tl.load(x.norms + column).to(tl.float32)
    bounds = factor[:, None] * tile_products(x, x, row, column, held, depth, how)
    bounds += theirs[None, :] * (1 - _ROUNDING)
    bounds -= (_doubt(depth) * tl.sqrt(own))[:, None] * tl.sqrt(theirs)[None, :]
    least = tl.min(bounds, 1) + own * (1 - _ROUNDING) - _UNDERFLOW
    _list(down, (least < limit) & (down < rows), doubtful, count)
