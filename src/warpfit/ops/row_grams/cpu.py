"""Sums along each fibre first, so that a marked cell costs one addition for each pair."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from warpfit.ops.row_grams.marks import WORD, Marks
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.lanes import WIDTH, load, store, zeros
from warpfit.runtime.cpu.threads import for_each


@inner()
def _pairs(rows: Any) -> Any:
    """`(size, pairs)`: the products of each two of `rows (rank, size)`, padded to whole lanes."""
    rank, size = rows.shape
    pairs = np.empty((size, (rank * (rank + 1) // 2 + WIDTH - 1) // WIDTH * WIDTH))
    for i in range(size):
        store(pairs, (i, pairs.shape[1] - WIDTH), 0)
        pair = 0
        for r in range(rank):
            for s in range(r + 1):
                pairs[i, pair] = rows[r, i] * rows[s, i]
                pair += 1
    return pairs


@inner()
def _sum_marked(
    words: Any, flipped: bool, across: Any, along: Any, cells: Any, totals: Any
) -> None:
    """Over one slice's marked cells, or if `flipped`, over the others. `cells` is for a list."""
    one = np.uint64(1)
    for pair in range(0, len(totals), WIDTH):
        store(totals, (pair,), 0)
    for fibre in range(len(words)):
        count = np.uint64(0)
        for place in range(words.shape[1]):
            word = np.uint64(words[fibre, place])
            if flipped:
                word ^= (one << np.uint64(min(len(along) - WORD * place, WORD))) - one
            while word:
                cells[count] = np.uint64(WORD * place) + trailing_zeros(word)
                count, word = count + one, word & (word - one)
        for pair in range(0, len(totals) if count else 0, WIDTH):
            sums = zeros(totals)
            for cell in range(count):
                sums += load(along, (cells[cell], pair))
            store(totals, (pair,), load(totals, (pair,)) + sums * load(across, (fibre, pair)))


@compiled()
def slice_grams(
    words: Any, of_missing: Any, outer: Any, inner: Any, products: Any, rounding: Any, out: Any
) -> None:
    """`products` are those of the Gram matrices of the marked modes, and of the constant ones."""
    across, along, (guard, least_left) = _pairs(outer), _pairs(inner), rounding
    totals, cells = np.empty(along.shape[1]), np.empty(len(along), np.uint32)
    for i in range(len(words)):
        for attempt in range(2):
            _sum_marked(words[i], attempt == 1, across, along, cells, totals)
            spoilt = False
            for r in range(len(inner)):
                for s in range(r + 1):
                    total = totals[r * (r + 1) // 2 + s]
                    if of_missing[i] and attempt == 0:
                        total = products[0, r, s] - total * (1 - guard if r == s else 1)
                        spoilt |= r == s and total < least_left * products[0, r, r]
                    out[i, r, s] = out[i, s, r] = total * products[1, r, s]
            if not spoilt:
                break


def row_grams(
    marks: Marks,
    outer: Tensor | None,
    inner: Tensor,
    grams: Tensor,
    constant: Sequence[int],
    rounding: tuple[float, float],
) -> Tensor:
    (models, rank, _), slices, threads = inner.shape, len(marks.words), torch.get_num_threads()
    outer = inner.new_ones(models, rank, 1) if outer is None else outer
    products = torch.stack([grams[[*modes]].prod(0) for modes in (marks.modes, constant)], 1)
    arrays = [part.double().contiguous().numpy() for part in (outer, inner, products)]
    words, of_missing = marks.arrays
    out, each = grams.new_empty(models, slices, rank, rank), ceil_div(slices * models, threads)

    def work(piece: tuple[int, int]) -> None:
        model, first = piece
        part, own = slice(first, first + each), (array[model] for array in arrays)
        slice_grams(words[part], of_missing[part], *own, rounding, out[model, part].numpy())

    for_each(work, product(range(models), range(0, slices, each)), threads)
    return out
