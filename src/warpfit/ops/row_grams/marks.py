"""A mask as bits, laid out for the slices along one mode."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.observed import Observed, slab_cells
from warpfit.ops.tiling import around, ceil_div
from warpfit.runtime.slabs import slabs

WORD = 32
# Times eight booleans that are read as one integer, these leave their bits, and their sum, in the
# top byte.
_TO_BITS, _TO_SUM = 0x0102040810204080, 0x0101010101010101


class Marks(NamedTuple):
    """Each slice marks its missing cells, or its observed ones if they are fewer.

    A mode along which the mask never changes is left out. If that is the slices' own mode, one
    slice stands for all.
    """

    words: Tensor  # (slices, fibres, words of a fibre), int32
    of_missing: Tensor  # (slices,), bool
    modes: list[int]  # that number the fibres, slowest first, and last the one along them
    most: int  # marks of one slice

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The first two, as compiled loops take them."""
        return self.words.numpy().view(np.uint32), self.of_missing.numpy()


def constant_axes(x: Tensor, observed: Observed) -> list[int]:
    """Those along which each fibre is all observed or all missing."""

    def is_constant(view: Tensor) -> bool:
        pieces = slabs(view.shape[::2], max(slab_cells(x) // view.shape[1], 1))
        known = (observed.where(view, (before, slice(None), after)) for before, after in pieces)
        return all(bool((part == part[:, :1]).all()) for part in known)

    return [a for a in range(x.ndim) if is_constant(x.view(around(x.shape, a, a + 1)))]


def _packed(known: Tensor, multiplier: int) -> Tensor:
    """A byte for each eight booleans along the last axis."""
    return ((known.view(torch.int64) * multiplier) >> 56).to(torch.uint8)


def marks_of(x: Tensor, observed: Observed, axis: int, constant: Collection[int]) -> Marks:
    """For the slices along `axis`, with axes for modes. `constant` are the `constant_axes`."""
    others = sorted((a for a in range(x.ndim) if a != axis), key=lambda a: x.shape[a])
    modes = [a for a in others if a not in constant] or others[:1]
    left_out = [a for a in constant if a not in modes]

    def arranged(cells: Tensor) -> Tensor:
        cells = cells[tuple(slice(1 if a in left_out else None) for a in range(x.ndim))]
        return cells.permute(axis, *(a for a in others if a not in modes), *modes)

    cells = arranged(x if observed.mask is None else observed.mask.view(x.shape))
    *leading, length = cells.shape
    padding = (0, -length % WORD)
    bits = x.new_zeros(*leading, ceil_div(length, WORD) * 4, dtype=torch.uint8)
    counts = x.new_zeros(len(cells), dtype=torch.int64)
    for slab in slabs(leading, max(slab_cells(x) // (3 * bits.shape[-1] * 8), 1)):
        known = cells[slab] == cells[slab] if observed.mask is None else cells[slab]
        known = pad(known, padding).flatten().clone().view(*known.shape[:-1], -1)
        bits[slab] = _packed(known, _TO_BITS)
        counts[slab[0]] += _packed(known, _TO_SUM).flatten(1).sum(1)

    words = bits.view(torch.int32).view(len(cells), -1, bits.shape[-1] // 4)
    of_missing = 2 * counts > cells[0].numel()
    words ^= -of_missing.int()[:, None, None]
    if length % WORD:
        words[..., -1] &= (1 << length % WORD) - 1
    most = int(torch.minimum(counts, cells[0].numel() - counts).max())
    return Marks(words, of_missing, modes, most)
