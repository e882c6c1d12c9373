from dataclasses import dataclass

from warpfit.ops.tiling import smallest_tile
from warpfit.runtime.device import DeviceSpec

NARROW = 64  # outputs that one tile holds, so that `through` draws its noise only once


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 2


def plan_through(columns: int, itemsize: int, spec: DeviceSpec) -> Tiles:
    broad = smallest_tile(columns, (16, 32, NARROW))
    if itemsize == 8:
        return Tiles(32 if spec.slowdown(itemsize) == 1 else 16, broad, 16, 4)
    # A warp on its own needs no barriers.
    return Tiles(16, broad, 32, 1, 1) if broad == 16 else Tiles(64, broad, 1024 // broad, 4)


def plan_product(rows: int, columns: int, depth: int, itemsize: int, spec: DeviceSpec) -> Tiles:
    """A tile of noise is drawn again for each tile of rows, so those are tall."""
    wide = itemsize == 8
    if spec.slowdown(itemsize) > 1:  # with no tensor cores for float64, larger tiles spill
        return Tiles(smallest_tile(rows, (16, 32)), 16, 16, 4)
    tall = smallest_tile(rows, (16, 32, 64) if wide or depth <= 32 else (16, 32, 64, 128))
    broad = smallest_tile(columns, (16, 32) if wide else (16, 32, 64))
    warps, stages = 8 if tall * broad > 2048 else 4, 3 if spec.capability == 90 else 2
    return Tiles(tall, broad, smallest_tile(depth, (16, 32)), warps, stages)
