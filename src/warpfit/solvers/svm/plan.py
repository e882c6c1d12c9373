"""How an SVM's fit spends its memory."""

from typing import NamedTuple

import numpy as np

from warpfit.ops.distances.points import Points
from warpfit.ops.smo.duals import LARGEST_SET
from warpfit.ops.tiling import MOST_GRID_ROWS
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import require, room

COPIES = 3  # of the data: as placed, in its frame, and sorted or in parts
_CPU_SET = 256
_VARIABLE_BYTES = 96  # the duals, and the choice of a working set
_GROUP_BYTES = 1 << 30
_MOST_PAIRS = MOST_GRID_ROWS
# A kernel value of few features is as quick to compute as to read, so the cache grows with them.
_CACHE_TO_DATA = 32
_LEAST_CACHE = 1 << 30
_LEAST_ROWS = 8


class Plan(NamedTuple):
    set_size: int
    groups: list[np.ndarray]  # of pairs that are solved side by side
    cache_rows: int


def plan_for(
    x: Points, lengths: np.ndarray, classes: int, cache: int | None, budget: int | None
) -> Plan:
    """`lengths` has each pair's samples. `cache` and `budget` are bytes."""
    device, itemsize = x.values.device, x.values.itemsize
    set_size, row = LARGEST_SET if is_gpu(x.values.device) else _CPU_SET, len(x) * itemsize

    def bytes_of(length: int) -> int:
        return _VARIABLE_BYTES * length + min(length, set_size) ** 2 * itemsize

    held = COPIES * x.values.nbytes + 8 * len(x) * (classes + 4)
    least = bytes_of(lengths.max())
    require(least + _LEAST_ROWS * row, device, "Use fewer samples", budget, held)
    cache = cache or max(_CACHE_TO_DATA * x.values.nbytes, _LEAST_CACHE)
    cache = min(cache, len(x) * row)
    # Half of what is free stays so.
    spare = room(device, 2 * (cache + max(least, _GROUP_BYTES))) // 2
    spare = spare if budget is None else min(spare, budget - held)
    work = max(min(spare // 4, _GROUP_BYTES, bytes_of(lengths.max()) * len(lengths)), least)

    groups, left = [], np.argsort(-lengths, kind="stable")
    while len(left):
        count = min(work // bytes_of(lengths[left[0]]), _MOST_PAIRS)
        groups.append(left[:count])
        left = left[count:]
    return Plan(set_size, groups, max(min(cache, spare - work) // row, min(_LEAST_ROWS, len(x))))
