import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from warpfit.ops.divergence import Divergence
from warpfit.ops.spmm.matrix import SparseMatrix, Term
from warpfit.runtime.threads import share

_WORK_A_PIECE = 1 << 22
_RUN = 64  # entries that are added up before they join a total in float64
_PLAIN, _QUOTIENT, _LOSS = range(3)


@numba.njit(nogil=True, cache=True, fastmath={"contract", "reassoc"})
def _add_rows(
    matrix: Any, own: Any, other: Any, out: Any, term: int, scalars: Any, first: int, stop: int
) -> None:
    starts, stops, columns, values = matrix
    scale, floor, zero = scalars
    sums, totals = np.zeros(out.shape[1], out.dtype), np.zeros(out.shape[1])
    for row in range(first, stop):
        for entry in range(starts[row], stops[row]):
            dense, weight = other[columns[entry]], values[entry] * scale
            if term != _PLAIN:
                model = zero
                for k in range(len(dense)):
                    model += own[row, k] * dense[k]
                ratio = weight / max(model, floor)
                if term == _LOSS:
                    totals[0] += weight * (math.log(ratio) - 1) if ratio > 0 else 0
                    continue
                weight = ratio
            for k in range(len(dense)):
                sums[k] += weight * dense[k]
            if entry % _RUN == 0:
                for k in range(len(sums)):
                    totals[k], sums[k] = totals[k] + sums[k], 0
        for k in range(len(sums)):
            out[row, k], totals[k], sums[k] = totals[k] + sums[k], 0, 0


def spmm(x: SparseMatrix, own: Tensor, other: Tensor, term: Term, scale: float) -> Tensor:
    (rows, depth), (models, rank, _) = x.shape, other.shape
    matrix = (*x.starts(depth).numpy(), x.columns.numpy(), x.values.numpy())
    others = other.mT.contiguous().numpy()
    owns = others if term == "plain" else own.mT.contiguous().numpy()
    out = other.new_empty(models, rows, 1 if term == "loss" else rank)
    scalars = np.array([scale, Divergence(1, scale).floor(other.dtype), 0], others.dtype)
    code = {"plain": _PLAIN, "quotient": _QUOTIENT, "loss": _LOSS}[term]

    def work(pieces: Iterator[tuple[int, tuple[int, int]]]) -> None:
        for m, (first, stop) in pieces:
            _add_rows(matrix, owns[m], others[m], out[m].numpy(), code, scalars, first, stop)

    cuts = sorted({0, *x.rows[:: max(_WORK_A_PIECE // rank, 1)].tolist(), rows})
    share(work, product(range(models), pairwise(cuts)), torch.get_num_threads())
    return out.sum((1, 2), dtype=torch.float64) if term == "loss" else out.mT.contiguous()
