from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div, smallest_tile, steps_per_split, vector_width
from warpfit.runtime.device import Card

_TILE_BYTES = 8192


@dataclass(frozen=True)
class Plan:
    rows: int  # a tile's extent over (before, after)
    depth: int
    vector: int
    steps: int  # tiles of depth that one program sums
    warps: int = 4


@lru_cache(maxsize=1024)
def plan(shape: tuple[int, ...], itemsize: int, card: Card) -> Plan:
    columns, before, depth, after = shape
    tile_depth = smallest_tile(depth, (16, 128)) if after == 1 else smallest_tile(depth, (8, 64))
    tile_rows = _TILE_BYTES // itemsize // tile_depth
    programs = columns * ceil_div(before * after, tile_rows)
    return Plan(
        rows=tile_rows,
        depth=tile_depth,
        vector=vector_width(depth if after == 1 else after, itemsize),
        steps=steps_per_split(ceil_div(depth, tile_depth), programs, card),
    )
