from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import for_each

_CELLS_A_PIECE = 1 << 20
_ROWS_A_CLUSTER = 32  # in a piece, at least: each piece has sums of its own


@compiled("contract")
def _add(x: Any, labels: Any, weights: Any, sums: Any) -> None:
    for i in range(len(x)):
        row, total, weight = x[i], sums[labels[i]], np.float64(weights[i])
        for k in range(len(row)):
            total[k] += weight * row[k]
        total[-1] += weight


def cluster_sums(x: Tensor, labels: Tensor, count: int, weights: Tensor) -> tuple[Tensor, Tensor]:
    step = max(_CELLS_A_PIECE // x.shape[1], _ROWS_A_CLUSTER * count)
    arrays = [part.numpy() for part in (x, labels, weights)]
    sums = np.zeros((ceil_div(len(x), step), count, x.shape[1] + 1))

    def work(piece: int) -> None:
        _add(*(array[piece * step : (piece + 1) * step] for array in arrays), sums[piece])

    for_each(work, range(len(sums)), torch.get_num_threads())
    whole = torch.from_numpy(sums.sum(0)).to(x.dtype)
    return whole[:, :-1], whole[:, -1:]
