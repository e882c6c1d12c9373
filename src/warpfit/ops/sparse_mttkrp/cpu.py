from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import for_each

_WORK_A_PIECE = 1 << 21


@compiled("contract")
def _add(
    rows: Any, indices: Any, values: Any, factors: Any, out: Any, first: int, stop: int
) -> None:
    columns = out.shape[1]
    term, total = np.empty(columns, out.dtype), np.zeros(columns, np.float64)
    for entry in range(first, stop):
        for j in range(columns):
            term[j] = values[entry]
        for mode in range(1, len(factors)):
            factor, i = factors[mode], np.uint64(indices[mode][entry])
            for j in range(columns):
                term[j] *= factor[i, j]
        factor, i = factors[0], np.uint64(indices[0][entry])
        for j in range(columns):
            total[j] += term[j] * factor[i, j]
        if entry + 1 == stop or rows[entry + 1] != rows[entry]:
            i = np.uint64(rows[entry])
            for j in range(columns):
                out[i, j] += total[j]
                total[j] = 0


def sparse_mttkrp(
    rows: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    factors: Sequence[Tensor],
    size: int,
    rows_rise: bool,
) -> Tensor:
    out, keys = values.new_zeros(size, factors[0].shape[1]), rows.numpy()
    places = tuple(index.numpy() for index in indices)
    matrices = tuple(factor.contiguous().numpy() for factor in factors)
    cuts = np.arange(0, len(keys), max(_WORK_A_PIECE // out.shape[1], 1))
    if rows_rise:  # threads take whole rows
        cuts = np.unique(keys.searchsorted(keys[cuts]))

    def work(piece: tuple[int, int]) -> None:
        _add(keys, places, values.numpy(), matrices, out.numpy(), *piece)

    threads = torch.get_num_threads() if rows_rise else 1
    for_each(work, pairwise([*cuts.tolist(), len(keys)]), threads)
    return out
