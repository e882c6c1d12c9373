from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import share

_WORK_A_PIECE = 1 << 21


@compiled("contract")
def _descend(arrays: Any, step: Any, passes: int, settled: float, first: int, stop: int) -> None:
    normals, slopes, current, inverses = arrays
    for row in range(first, stop):
        problem = row // (len(step) // len(normals))
        normal, inverse, slope = normals[problem], inverses[problem], slopes[row].copy()
        for _ in range(passes):
            latest = whole = 0.0
            for k in range(len(slope)):
                moved = max(step[row, k] + slope[k] * inverse[k], -current[row, k])
                change, step[row, k] = moved - step[row, k], moved
                latest, whole = latest + change * change, whole + moved * moved
                if change != 0:
                    for j in range(len(slope)):
                        slope[j] -= change * normal[k, j]
            if latest <= settled * whole:
                break


def nnls(*arrays: Tensor, passes: int, settled: float) -> Tensor:
    step = torch.zeros_like(arrays[1])
    *inputs, out = (part.flatten(0, 1).numpy() for part in (*arrays, step))
    each = max(_WORK_A_PIECE // (passes * out.shape[1] ** 2), 1)

    def work(firsts: Iterator[int]) -> None:
        for first in firsts:
            _descend(tuple(inputs), out, passes, settled, first, min(first + each, len(out)))

    share(work, range(0, len(out), each), torch.get_num_threads())
    return step
