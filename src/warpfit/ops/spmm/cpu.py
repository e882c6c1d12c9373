import math
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.divergence import Divergence
from warpfit.ops.spmm.matrix import SparseMatrix, Term
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.lanes import WIDTH, load, store, total, zeros
from warpfit.runtime.cpu.threads import for_each

_WORK_A_PIECE, _RESULTS_A_PIECE = 1 << 22, 1 << 15
_RUN = 64  # entries that are added up before they join a total in float64
PLAIN, _QUOTIENT, _LOSS = range(3)


@compiled("contract")
def add_rows(
    matrix: Any, own: Any, other: Any, out: Any, term: int, scalars: Any, first: int, stop: int
) -> None:
    """Into `out (rank, stop − first)`. `own` and `other` are as `by_slices` makes them."""
    (starts, stops, columns, values), (scale, floor), width = matrix, scalars, other.shape[1]
    weights, places = np.empty(_RUN, other.dtype), np.zeros(_RUN, np.uint64)
    sums, totals = np.zeros(width, other.dtype), np.zeros(width)
    for row in range(first, stop):
        for start in range(starts[row], stops[row], _RUN):
            count = min(stops[row] - start, _RUN)
            for i in range((count + 3) // 4 * 4):
                entry = np.uint64(start + min(i, count - 1))
                weights[i], places[i] = values[entry] * scale if i < count else 0, columns[entry]
            for i in range(0 if term == PLAIN else count):
                model = zeros(other)
                for k in range(0, width, WIDTH):
                    model += load(own, (row, k)) * load(other, (places[i], k))
                ratio = weights[i] / max(total(model), floor)
                if term == _LOSS and ratio > 0:
                    totals[0] += weights[i] * (math.log(ratio) - 1)
                weights[i] = ratio
            for four in range(0 if term == _LOSS else (count + 3) // 4):
                i = 4 * four
                a, b, c, d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
                p, q, r, s = places[i], places[i + 1], places[i + 2], places[i + 3]
                for k in range(0, width, WIDTH):
                    terms = a * load(other, (p, k)) + b * load(other, (q, k))
                    terms += c * load(other, (r, k)) + d * load(other, (s, k))
                    store(sums, (k,), load(sums, (k,)) + terms)
            for k in range(width if start + _RUN < stops[row] else 0):
                totals[k], sums[k] = totals[k] + sums[k], 0
        for k in range(len(out)):
            out[k, row - first], totals[k], sums[k] = totals[k] + sums[k], 0, 0


def arrays_of(x: SparseMatrix) -> tuple[np.ndarray, ...]:
    return (*x.starts(x.shape[1]).numpy(), x.columns.numpy(), x.values.numpy())


def by_slices(factor: Tensor) -> np.ndarray:
    """A copy of `factor (models, rank, size)` as `add_rows` takes it."""
    return pad(factor.mT, (0, -factor.shape[1] % WIDTH)).contiguous().numpy()


def pieces_of(x: SparseMatrix, rank: int) -> list[tuple[int, int]]:
    """Runs of rows for threads to take, each with a result that stays in the cache."""
    by_entries = x.rows[:: max(_WORK_A_PIECE // rank, 1)].tolist()
    by_rows = range(0, x.shape[0], max(_RESULTS_A_PIECE // rank, 1))
    return [*pairwise(sorted({*by_entries, *by_rows, x.shape[0]}))]


def spmm(x: SparseMatrix, own: Tensor, other: Tensor, term: Term, scale: float) -> Tensor:
    rows, (models, rank, _), matrix = x.shape[0], other.shape, arrays_of(x)
    others = by_slices(other)
    owns = others if term == "plain" else by_slices(own)
    out = other.new_empty(models, 1 if term == "loss" else rank, rows)
    scalars = float(scale), float(Divergence(1, scale).floor(other.dtype))
    code = {"plain": PLAIN, "quotient": _QUOTIENT, "loss": _LOSS}[term]

    def work(piece: tuple[int, tuple[int, int]]) -> None:
        m, (first, stop) = piece
        part = np.empty((out.shape[1], stop - first), others.dtype)
        add_rows(matrix, owns[m], others[m], part, code, scalars, first, stop)
        out.numpy()[m, :, first:stop] = part

    for_each(work, product(range(models), pieces_of(x, rank)), torch.get_num_threads())
    return out.sum((1, 2), dtype=torch.float64) if term == "loss" else out
