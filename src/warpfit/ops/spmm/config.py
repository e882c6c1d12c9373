from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.device import DeviceSpec

LONGEST_ROW = 2048  # bytes of a dense row that a warp holds in registers
LEAST_RUN = 24  # entries of a row in a panel, on average; fewer do not repay their sum
_LONG_RUN = 512  # cutting longer runs gives the warps more even work
_MOST_PANELS = 65535  # a grid's limit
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
    lanes = smallest_tile(vectors, (1, 2, 4, 8, 16, 32))
    if row_bytes > LONGEST_ROW:
        return None
    span = ceil_div(vectors, lanes)
    panels = ceil_div(depth, spec.shared_memory // (16 * vectors))
    reused = entries >= 4 * depth * spec.multiprocessors  # else a block's copy is hardly read
    staged = reused and panels <= min(max(entries // (rows * LEAST_RUN), 1), _MOST_PANELS)
    if not staged:
        panels = min(max(entries // (rows * _LONG_RUN), ceil_div(depth, 2**31)), _MOST_PANELS)
    width = ceil_div(depth, panels)
    threads = 256 if not staged else 1024 if span == 1 else 512
    warps = _WAVES * spec.multiprocessors * 32
    turns = min(max(rows * panels * models // warps, 1), 32)
    return Plan(vectors, lanes, span, staged, width, threads, turns)
