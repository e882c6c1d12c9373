from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

from warpfit.ops.tiling import around, ceil_div, vector_width

_SHORT = 32  # columns, of a tile for a last mode that would leave a wider one mostly empty


@dataclass(frozen=True)
class Plan:
    vector: int
    rows: int = 64
    columns: int = 128
    components: int = 16
    warps: int = 4
    stages: int = 2


@lru_cache(maxsize=1024)
def three_groups(shape: tuple[int, ...]) -> tuple[int, int]:
    """Two cuts that merge the modes into three, with small factors and well-filled tiles."""

    def cost(cuts: tuple[int, int]) -> float:
        outer, middle, inner = around(shape, *cuts)
        tiles = outer * ceil_div(middle, Plan.rows) * ceil_div(inner, Plan.columns)
        return outer + middle + inner + 8 * tiles

    return min(combinations(range(len(shape)), 2), key=cost)


def plan(shape: tuple[int, ...], itemsize: int, masked: bool, writes: bool) -> Plan:
    """`writes` is for a launch that fills cells, or sums by slices."""
    narrow = writes or (masked and itemsize == 8)  # or a tile would not fit the registers
    cells = Plan.rows * Plan.columns // (2 if narrow else 1)
    columns = _SHORT if shape[2] <= _SHORT and shape[1] > Plan.rows else cells // Plan.rows
    return Plan(vector_width(shape[2], itemsize), min(cells // columns, 2 * Plan.rows), columns)
