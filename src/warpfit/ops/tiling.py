"""Arithmetic that planners and launchers share."""

import math
from collections.abc import Sequence

from torch import Tensor

from warpfit.runtime.device import DeviceSpec

WARP = 32  # NVIDIA's. A portable kernel's planner reads `spec.warp` where it means a whole warp.
MOST_THREADS = 1024  # of a block
MOST_GRID_ROWS = 65535  # blocks along a grid's second or third axis
BLOCK_OVERHEAD = 1024  # bytes of shared memory that the driver takes for each block
_LEAST_STEPS = 8  # fewer do not repay a second stage


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def smallest_tile(extent: int, choices: Sequence[int]) -> int:
    """The first of `choices` that covers `extent`, else the last."""
    return next((tile for tile in choices if tile >= extent), choices[-1])


def lanes_for(vectors: int) -> int:
    """A lane for each vector of a row, as a power of two up to a warp."""
    return smallest_tile(vectors, (1, 2, 4, 8, 16, WARP))


def vector_width(contiguous: int, itemsize: int) -> int:
    """Elements in the widest load, up to 16 bytes, that stays aligned from row to row."""
    return math.gcd(contiguous, 16 // itemsize)


def alignment(x: Tensor) -> int:
    """The bytes, up to 16, that the address of `x` is a multiple of."""
    return math.gcd(x.data_ptr(), 16)


def steps_per_split(steps: int, programs: int, spec: DeviceSpec, resident: int = 4) -> int:
    """Cut a sum of `steps` into parts when its output has too few tiles to fill the GPU."""
    splits = max(min(resident * spec.multiprocessors // programs, steps // _LEAST_STEPS), 1)
    return ceil_div(steps, splits)


def padded_shared_memory(shared: int, blocks: int, spec: DeviceSpec) -> int:
    """The `shared` bytes of a block, padded so that no multiprocessor can take over its share.

    Blocks of a programmatic dependent launch would otherwise crowd onto those that are free first.
    """
    return max(shared, spec.shared_memory // (ceil_div(blocks, spec.multiprocessors) + 1))


def add_splits(parts: Tensor) -> Tensor:
    """The second stage of a split sum. Atomics would make the last bits vary from run to run."""
    return parts[0] if len(parts) == 1 else parts.sum(0)


def around(shape: Sequence[int], first: int, stop: int) -> tuple[int, int, int]:
    """The sizes before, within and after the modes `first` to `stop - 1`."""
    return math.prod(shape[:first]), math.prod(shape[first:stop]), math.prod(shape[stop:])
