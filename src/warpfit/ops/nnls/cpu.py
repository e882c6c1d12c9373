from typing import Any

import torch
from torch import Tensor

from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import for_each

_WORK_A_PIECE = 1 << 22
_LIKELY_PASSES = 16  # most rows settle so soon, whatever the limit


@compiled("contract")
def _descend(arrays: Any, step: Any, passes: int, settled: float, first: int, stop: int) -> None:
    normals, gradients, current, inverses = arrays
    for row in range(first, stop):
        problem = row // (len(step) // len(normals))
        normal, inverse, gradient = normals[problem], inverses[problem], gradients[row].copy()
        for _ in range(passes):
            latest = whole = 0.0
            for k in range(len(gradient)):
                moved = max(step[row, k] + gradient[k] * inverse[k], -current[row, k])
                change, step[row, k] = moved - step[row, k], moved
                latest, whole = latest + change * change, whole + moved * moved
                if change != 0:
                    for j in range(len(gradient)):
                        gradient[j] -= change * normal[k, j]
            if latest <= settled * whole:
                break


def nnls(*arrays: Tensor, passes: int, settled: float) -> Tensor:
    step = torch.zeros_like(arrays[1])
    *inputs, out = (part.flatten(0, 1).numpy() for part in (*arrays, step))
    each = max(_WORK_A_PIECE // (min(passes, _LIKELY_PASSES) * out.shape[1] ** 2), 1)

    def work(first: int) -> None:
        _descend(tuple(inputs), out, passes, settled, first, min(first + each, len(out)))

    for_each(work, range(0, len(out), each), torch.get_num_threads())
    return step
