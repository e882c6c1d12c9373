import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.divergence import Divergence
from warpfit.ops.spmm.matrix import SparseMatrix, Term
from warpfit.runtime.jit import compiled
from warpfit.runtime.lanes import WIDTH, load, store, total, zeros
from warpfit.runtime.threads import share

_WORK_A_PIECE = 1 << 22
_RUN = 64  # entries that are added up before they join a total in float64
PLAIN, _QUOTIENT, _LOSS = range(3)


@compiled("contract")
def add_rows(
    matrix: Any, own: Any, other: Any, out: Any, term: int, scalars: Any, first: int, stop: int
) -> None:
    """Into `out (rank, rows)`. `own` and `other` have a row for each slice, of whole lanes."""
    (starts, stops, columns, values), (scale, floor), width = matrix, scalars, other.shape[1]
    weights, sums = np.empty(_RUN, other.dtype), np.empty(width, other.dtype)
    totals = np.zeros(width)
    for row in range(first, stop):
        for start in range(starts[row], stops[row], _RUN):
            count, places, entries = min(stops[row] - start, _RUN), columns[start:], values[start:]
            for i in range(count):
                weights[i] = entries[i] * scale
            for i in range(0 if term == PLAIN else count):
                model = zeros(other)
                for k in range(0, width, WIDTH):
                    model += load(own, (row, k)) * load(other, (places[i], k))
                ratio = weights[i] / max(total(model), floor)
                if term == _LOSS and ratio > 0:
                    totals[0] += weights[i] * (math.log(ratio) - 1)
                weights[i] = ratio
            if term == _LOSS:
                continue
            for k in range(0, width, WIDTH):
                even = odd = zeros(other)  # two sums hide the latency of each
                for pair in range(count // 2):
                    even += weights[2 * pair] * load(other, (places[2 * pair], k))
                    odd += weights[2 * pair + 1] * load(other, (places[2 * pair + 1], k))
                if count % 2:
                    even += weights[count - 1] * load(other, (places[count - 1], k))
                store(sums, (k,), even + odd)
            for k in range(width):
                totals[k] += sums[k]
        for k in range(len(out)):
            out[k, row], totals[k] = totals[k], 0


def arrays_of(x: SparseMatrix) -> tuple[np.ndarray, ...]:
    return (*x.starts(x.shape[1]).numpy(), x.columns.numpy(), x.values.numpy())


def spmm(x: SparseMatrix, own: Tensor, other: Tensor, term: Term, scale: float) -> Tensor:
    rows, (models, rank, _), matrix = x.shape[0], other.shape, arrays_of(x)

    def by_slices(factor: Tensor) -> np.ndarray:
        return pad(factor.mT, (0, -rank % WIDTH)).contiguous().numpy()

    others = by_slices(other)
    owns = others if term == "plain" else by_slices(own)
    out = other.new_empty(models, 1 if term == "loss" else rank, rows)
    scalars = float(scale), float(Divergence(1, scale).floor(other.dtype))
    code = {"plain": PLAIN, "quotient": _QUOTIENT, "loss": _LOSS}[term]

    def work(pieces: Iterator[tuple[int, tuple[int, int]]]) -> None:
        for m, (first, stop) in pieces:
            add_rows(matrix, owns[m], others[m], out[m].numpy(), code, scalars, first, stop)

    cuts = sorted({0, *x.rows[:: max(_WORK_A_PIECE // rank, 1)].tolist(), rows})
    share(work, product(range(models), pairwise(cuts)), torch.get_num_threads())
    return out.sum((1, 2), dtype=torch.float64) if term == "loss" else out
