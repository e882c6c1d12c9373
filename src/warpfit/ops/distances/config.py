from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.device import DeviceSpec

Job = Literal["nearest", "screen", "candidates", "pairwise", "combine"]


@dataclass(frozen=True)
class Plan:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the job, the size of a value, and whether the depth is small.
TILES = {
    ("nearest", 4, True): Plan(128, 128, 64, 4, 2),
    ("nearest", 4, False): Plan(64, 128, 64, 4, 2),
    ("nearest", 8, True): Plan(128, 32, 64, 4, 2),
    ("nearest", 8, False): Plan(64, 128, 16, 4, 3),
    ("screen", 4, True): Plan(128, 64, 64, 4, 2),
    ("screen", 4, False): Plan(128, 128, 64, 8, 4),
    ("candidates", 4, True): Plan(128, 32, 64, 4, 2),
    ("candidates", 4, False): Plan(128, 32, 64, 4, 2),
    ("pairwise", 4, True): Plan(64, 32, 64, 4, 1),
    ("pairwise", 4, False): Plan(128, 64, 32, 4, 3),
    ("pairwise", 8, True): Plan(64, 32, 16, 4, 2),
    ("pairwise", 8, False): Plan(64, 64, 16, 4, 3),
    ("combine", 4, True): Plan(64, 64, 64, 4, 2),
    ("combine", 4, False): Plan(64, 64, 64, 4, 3),
    ("combine", 8, True): Plan(64, 32, 64, 4, 2),
    ("combine", 8, False): Plan(64, 64, 16, 4, 3),
}
_FEW_ROWS = Plan(16, 64, 32, 4, 3)
_DEEP_SEARCH = Plan(128, 128, 64, 8, 3)
_ONE_STEP, _DEEP = 64, 512
_LEAST_TO_SCREEN = 1 << 31  # multiplications that repay the second launch
_SHALLOW, _FEW_CENTRES = 16, 512
MOST_CANDIDATES = 32
_NARROW_TERMS = 1024


def is_shallow(columns: int, width: int) -> bool:
    """Whether a search of float32 parts takes less time than Triton's tiles take to set up."""
    return 4 < width <= _SHALLOW and columns <= _FEW_CENTRES


def is_narrow(columns: int, width: int, itemsize: int) -> bool:
    """Whether a search is quicker without the tensor cores."""
    return width * itemsize == 16 or (width <= _SHALLOW and columns * width <= _NARROW_TERMS)


def screens(rows: int, columns: int, depth: int) -> bool:
    """Whether a search starts from the high parts alone."""
    return rows * columns * depth >= _LEAST_TO_SCREEN


@lru_cache(maxsize=1024)
def plan(job: Job, rows: int, columns: int, depth: int, itemsize: int, spec: DeviceSpec) -> Plan:
    tile = TILES[job, itemsize, depth <= _ONE_STEP]
    if job == "pairwise" and rows <= _FEW_ROWS.rows:
        return _FEW_ROWS
    if (job, itemsize) == ("nearest", 4) and depth > _DEEP:
        tile = _DEEP_SEARCH
    tile = replace(tile, depth=min(tile.depth, smallest_tile(depth, (16, 32, _ONE_STEP))))
    tile = replace(tile, columns=min(tile.columns, smallest_tile(columns, (16, 32, 64, 128))))
    # Few rows need smaller tiles to fill the GPU, and other GPUs' products need more registers.
    few = ceil_div(rows, tile.rows) < spec.multiprocessors and job != "pairwise"
    if few or spec.capability != 90:
        tile = replace(tile, rows=64, warps=4, columns=min(tile.columns, 64))
    return tile if spec.capability == 90 else replace(tile, stages=min(tile.stages, 2))
