from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div, steps_per_split, vector_width
from warpfit.runtime.device import DeviceSpec

_TILE_BYTES = 8192


@dataclass(frozen=True)
class Plan:
    rows: int  # a tile's extent over (before, after)
    depth: int
    vector: int
    steps: int  # tiles of depth that one program sums
    warps: int = 4


@lru_cache(maxsize=1024)
def plan(shape: tuple[int, ...], itemsize: int, spec: DeviceSpec) -> Plan:
    columns, before, depth, after = shape
    choices = (128, 64, 16) if after == 1 else (64, 32, 8)
    # Padding is wasted work, and so is a step of the loop.
    tile_depth = min(choices, key=lambda tile: ceil_div(depth, tile) * (tile + choices[-1]))
    tile_rows = _TILE_BYTES // itemsize // tile_depth
    programs = columns * ceil_div(before * after, tile_rows)
    return Plan(
        rows=tile_rows,
        depth=tile_depth,
        vector=vector_width(depth if after == 1 else after, itemsize),
        steps=steps_per_split(ceil_div(depth, tile_depth), programs, spec),
    )
