from dataclasses import dataclass

from warpfit.ops.tiling import smallest_tile

NARROW = 64  # outputs that one tile holds, so that `through` draws its noise only once


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int


def plan_through(columns: int, depth: int) -> Tiles:
    return Tiles(64, smallest_tile(columns, (16, 32, NARROW)), smallest_tile(depth, (16, 32)), 4)


def plan_product(rows: int, columns: int, depth: int, itemsize: int) -> Tiles:
    """A tile of noise is drawn again for each tile of rows, so those are tall."""
    wide = itemsize == 8
    tall = smallest_tile(rows, (16, 32, 64) if wide else (16, 32, 64, 128))
    broad = smallest_tile(columns, (16, 32) if wide else (16, 32, 64))
    return Tiles(tall, broad, smallest_tile(depth, (16, 32)), 8 if tall * broad > 4096 else 4)
