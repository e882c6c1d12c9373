from dataclasses import dataclass

from warpfit.ops.tiling import smallest_tile

NARROW = 64  # outputs that one tile holds, so that `through` draws its noise only once


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 2


def plan_through(columns: int, itemsize: int) -> Tiles:
    broad = smallest_tile(columns, (16, 32, NARROW))
    return (
        Tiles(32, broad, 16, 4) if itemsize == 8 else Tiles(64, broad, 32 if broad < 64 else 16, 4)
    )


def plan_product(rows: int, columns: int, depth: int, itemsize: int) -> Tiles:
    """A tile of noise is drawn again for each tile of rows, so those are tall."""
    wide = itemsize == 8
    tall = smallest_tile(rows, (16, 32, 64) if wide else (16, 32, 64, 128))
    broad = smallest_tile(columns, (16, 32) if wide else (16, 32, 64))
    return Tiles(tall, broad, smallest_tile(depth, (16, 32)), 8 if tall * broad > 4096 else 4)
