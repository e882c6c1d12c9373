import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.divergence import Divergence
from warpfit.ops.spmm.matrix import Term
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.lanes import WIDTH, load, store, total, zeros
from warpfit.runtime.cpu.threads import for_each, threads_for

_WORK_A_PIECE = 1 << 21
_RUN = 64  # entries that are added up before they join a total in float64


@compiled("contract")
def _add(
    rows: Any, indices: Any, values: Any, factors: Any, out: Any, first: int, stop: int
) -> None:
    columns = out.shape[1]
    term, sums = np.empty(columns, out.dtype), np.zeros(columns, np.float64)
    for entry in range(first, stop):
        for j in range(columns):
            term[j] = values[entry]
        for mode in range(1, len(factors)):
            factor, i = factors[mode], np.uint64(indices[mode][entry])
            for j in range(columns):
                term[j] *= factor[i, j]
        factor, i = factors[0], np.uint64(indices[0][entry])
        for j in range(columns):
            sums[j] += term[j] * factor[i, j]
        if entry + 1 == stop or rows[entry + 1] != rows[entry]:
            i = np.uint64(rows[entry])
            for j in range(columns):
                out[i, j] += sums[j]
                sums[j] = 0


def _pieces(keys: np.ndarray, columns: int, rows_rise: bool) -> list[tuple[int, int]]:
    cuts = np.arange(0, len(keys), max(_WORK_A_PIECE // columns, 1))
    if rows_rise and len(cuts) > 1:  # threads take whole rows
        cuts = np.unique(keys.searchsorted(keys[cuts]))
    return [*pairwise([*cuts.tolist(), len(keys)])]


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

    def work(piece: tuple[int, int]) -> None:
        _add(keys, places, values.numpy(), matrices, out.numpy(), *piece)

    threads = torch.get_num_threads() if rows_rise else 1
    for_each(work, _pieces(keys, out.shape[1], rows_rise), threads)
    return out


@compiled("contract")
def _add_terms(entries: Any, slices: Any, out: Any, scalars: Any, first: int, stop: int) -> None:
    """`slices (all sizes, width)` are the factors end to end, and `starts` where each begins."""
    (indices, values, starts, modes), (is_loss, scale, floor) = entries, scalars
    width, mode = slices.shape[1], modes[0]
    terms, sums = np.empty(width, slices.dtype), np.zeros(width, slices.dtype)
    for entry in range(first, stop):
        row, model = np.uint64(indices[mode, entry]), zeros(slices)
        for k in range(0, width, WIDTH):
            term = load(slices, (starts[modes[1]] + indices[modes[1], entry], k))
            for other in range(2, len(modes)):
                term *= load(slices, (starts[modes[other]] + indices[modes[other], entry], k))
            store(terms, (k,), term)
            model += term * load(slices, (starts[mode] + indices[mode, entry], k))
        x = values[entry] * scale
        ratio = x / max(total(model), floor)
        if is_loss:
            out[0, row] += x * (math.log(ratio) - 1) if ratio > 0 else 0
            continue
        for k in range(0, width, WIDTH):
            store(sums, (k,), load(sums, (k,)) + ratio * load(terms, (k,)))
        if entry + 1 == stop or entry % _RUN == 0 or indices[mode, entry + 1] != row:
            for r in range(len(out)):
                out[r, row], sums[r] = out[r, row] + sums[r], 0


def model_sums(
    indices: Tensor, values: Tensor, factors: Sequence[Tensor], mode: int, term: Term, scale: float
) -> Tensor:
    (count, rank, size), places, cells = factors[mode].shape, indices.numpy(), values.numpy()
    starts = np.cumsum([0, *(factor.shape[2] for factor in factors)])
    slices = np.zeros((count, starts[-1], rank + -rank % WIDTH), cells.dtype)
    for factor, first, stop in zip(factors, starts, starts[1:], strict=False):
        slices[:, first:stop, :rank] = factor.numpy().mT
    entries = (places, cells, starts, (np.arange(len(factors)) + mode) % len(factors))
    number, out = cells.dtype.type, np.zeros((count, 1 if term == "loss" else rank, size))
    scalars = (term == "loss", number(scale), number(Divergence(1, scale).floor(values.dtype)))

    def work(job: tuple[int, tuple[int, int]]) -> None:
        _add_terms(entries, slices[job[0]], out[job[0]], scalars, *job[1])

    jobs = product(range(count), _pieces(places[mode], rank, True))
    for_each(work, jobs, threads_for(8 * count * rank * len(cells)))
    return torch.from_numpy(out.astype(cells.dtype, copy=False))
