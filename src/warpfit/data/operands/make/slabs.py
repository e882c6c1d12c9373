"""Deal a sparse tensor's entries, which come in any order, into slabs of neighbouring slices."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.data.operands.shelf import Shelf, Shelved

_AMPLE_SLICES = 256


class Dealt(NamedTuple):
    slices: range
    weight: int  # its entries, but at least a given number for each slice
    pieces: list[Shelved]  # indices, which count from the first slice, and values


def mode_to_cut(shape: tuple[int, ...]) -> int:
    """The longest. But a tensor's first serves better: CP's start needs no Gram matrix of it."""
    return 0 if len(shape) > 2 and shape[0] >= _AMPLE_SLICES else shape.index(max(shape))


def _bounds(counts: Tensor, size: int) -> list[int]:
    """Of runs of slices with at most `size` entries, or else of one slice."""
    before, bounds = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).cpu(), [0]
    while bounds[-1] < len(counts):
        stop = int(torch.searchsorted(before, before[bounds[-1]] + size, right=True)) - 1
        bounds.append(max(stop, bounds[-1] + 1))
    return bounds


def dealt_into_slabs(
    pieces: Callable[[], Iterator[tuple[Tensor, Tensor]]],
    cut: int,
    slices: int,
    size: int,
    least_weight: int,
    shelf: Shelf,
) -> list[Dealt]:
    """In two passes over the `pieces`: one to count each slice's entries, and one to deal them."""
    counts = sum(indices[cut].bincount(minlength=slices) for indices, _ in pieces())
    assert isinstance(counts, Tensor)
    bounds = _bounds(counts.clamp_(min=least_weight), size)
    slabs = [Dealt(range(a, b), int(counts[a:b].sum()), []) for a, b in pairwise(bounds)]
    for indices, values in pieces():
        places, order = indices[cut].sort(stable=True)
        ends = torch.searchsorted(places, places.new_tensor(bounds)).tolist()
        for slab, (start, stop) in zip(slabs, pairwise(ends), strict=True):
            if start < stop or not slab.pieces:
                own = indices.index_select(1, order[start:stop])
                own[cut] -= slab.slices.start
                slab.pieces.append(shelf.put(own, values[order[start:stop]]))
    return slabs
