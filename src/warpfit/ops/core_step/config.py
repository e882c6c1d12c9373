import math

from warpfit.ops.tiling import smallest_tile

STEPS = 25
SIZE_BITS = 7  # the core's sizes reach the kernel as the fields of one integer


def suits_one_block(shape: tuple[int, ...]) -> bool:
    """Above this, a launch for each product is the quicker."""
    described = len(shape) * SIZE_BITS < 64 and max(shape) < 1 << SIZE_BITS
    return described and math.prod(shape) * sum(shape) <= 1 << 18


def threads(cells: int, warp: int) -> int:
    return smallest_tile(cells, (warp, 128, 512, 1024))
