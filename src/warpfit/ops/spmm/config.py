from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import MOST_GRID_ROWS, WARP, ceil_div, lanes_for
from warpfit.runtime.device import DeviceSpec

LONGEST_ROW = 2048  # bytes of a dense row that a warp holds in registers
BAND = 512  # bytes of a dense row of several models' components: a vector for each lane
LEAST_RUN = 24  # entries of a row in a panel, on average; fewer do not repay their sum
_LONG_RUN = 512  # cutting longer runs gives the warps more even work
_WAVES = 8


@dataclass(frozen=True)
class Plan:
    vectors: int  # of 16 bytes, in a dense row
    lanes: int
    span: int
    staged: bool  # whether a panel's dense rows are in shared memory
    width: int  # columns in a panel
    threads: int
    turns: int  # rows for each warp


@lru_cache(maxsize=1024)
def plan(
    shape: tuple[int, int], entries: int, row_bytes: int, models: int, spec: DeviceSpec
) -> Plan | None:
    """None if a dense row is too long."""
    (rows, depth), vectors = shape, ceil_div(row_bytes, 16)
    lanes = lanes_for(vectors)
    if row_bytes > LONGEST_ROW:
        return None
    span = ceil_div(vectors, lanes)
    panels = ceil_div(depth, spec.shared_memory // (16 * vectors))
    reused = entries >= 4 * depth * spec.multiprocessors  # else a block's copy is hardly read
    staged = reused and panels <= min(max(entries // (rows * LEAST_RUN), 1), MOST_GRID_ROWS)
    if not staged:
        panels = min(max(entries // (rows * _LONG_RUN), ceil_div(depth, 2**31)), MOST_GRID_ROWS)
    width = ceil_div(depth, panels)
    threads = 256 if not staged else 1024 if span == 1 else 512
    warps = _WAVES * spec.multiprocessors * 32
    turns = min(max(rows * panels * models // warps, 1), WARP)
    return Plan(vectors, lanes, span, staged, width, threads, turns)
