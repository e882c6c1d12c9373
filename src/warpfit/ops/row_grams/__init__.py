"""Each slice's Gram matrix over its observed cells: Σ z zᵀ, with z a cell's Khatri-Rao row.

It takes a term only for each marked cell. Where those are the missing ones, their sum is taken
off the sum over all cells, which is the product of the modes' Gram matrices. If that leaves too
little to be accurate, the slice is summed again over its observed cells. A mode that the marks
leave out multiplies the result by its own Gram matrix.
"""

from collections.abc import Sequence
from itertools import combinations, product

import torch
from torch import Tensor

from warpfit.ops.dispatch import spec_on
from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.row_grams import config
from warpfit.ops.row_grams.marks import Marks
from warpfit.ops.tiling import ceil_div


def row_grams(marks: Marks, factors: Sequence[Tensor], grams: Tensor, mode: int) -> Tensor:
    """`(models, slices, rank, rank)` in float64. On a GPU, `config.applies` must hold.

    `factors (models, rank, size)` have rows of length at most 1, and their Gram matrices are
    `grams (modes, models, rank, rank)`. Those of `mode` are not read.
    """
    *slow, inner = (factors[m] for m in marks.modes)
    outer = khatri_rao(slow) if slow else None
    constant = [m for m in range(len(factors)) if m != mode and m not in marks.modes]
    rounding = config.rounding_for(inner.dtype)
    if (spec := spec_on("row_grams", inner.device)) is None:
        from warpfit.ops.row_grams import cpu

        return cpu.row_grams(marks, outer, inner, grams, constant, rounding)
    if inner.shape[1] > config.LARGEST_RANK:
        return _in_blocks(marks, factors, grams, mode)
    from warpfit.ops.row_grams import gpu

    plan = config.plan(marks.words.shape, marks.most, *inner.shape[:2], spec)
    return gpu.row_grams(marks, outer, inner, grams, constant, rounding, plan)


def _in_blocks(marks: Marks, factors: Sequence[Tensor], grams: Tensor, mode: int) -> Tensor:
    """The components are cut into blocks, and each launch takes a pair of them."""
    models, rank, size = factors[mode].shape
    width = ceil_div(rank, ceil_div(2 * rank, config.LARGEST_RANK))
    out = grams.new_empty(models, size, rank, rank)
    numbers = torch.arange(rank, device=grams.device)
    for a, b in combinations([slice(r, r + width) for r in range(0, rank, width)], 2):
        both = torch.cat([numbers[a], numbers[b]])
        own_grams = grams.index_select(2, both).index_select(3, both)
        found = row_grams(marks, [f.index_select(1, both) for f in factors], own_grams, mode)
        places = (a, slice(width)), (b, slice(width, None))
        for (down, own_down), (across, own_across) in product(places, repeat=2):
            out[..., down, across] = found[..., own_down, own_across]
    return out
