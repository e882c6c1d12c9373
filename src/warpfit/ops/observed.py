"""How to read a dense tensor that has missing cells."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from warpfit.runtime.slabs import slabs

LARGEST_SLAB = 1 << 25  # cells


def slab_cells(x: Tensor) -> int:
    """Enough to keep a GPU busy, but a small share of the tensor. On a CPU they stay cached."""
    return 1 << 20 if x.is_cpu else min(max(x.numel() // 12, 1 << 21), LARGEST_SLAB)


class Observed(NamedTuple):
    """Missing cells read as zero: those that are False in `mask`, or without one, NaN."""

    mask: Tensor | None  # contiguous, with as many cells as the tensor
    ones: bool = False  # whether the other cells read as one

    def where(self, x: Tensor, slab: tuple[slice, ...]) -> Tensor:
        return x[slab] == x[slab] if self.mask is None else self.mask.view(x.shape)[slab]

    def along(self, part: slice) -> "Observed":
        """For that part of the tensor's first axis."""
        return self if self.mask is None else self._replace(mask=self.mask[part])

    def slabs(self, x: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Copies of whole fibres of `x (before, depth, after)`, and where they lie."""
        for before, after in slabs(x.shape[::2], max(slab_cells(x) // x.shape[1], 1)):
            known = self.where(x, slab := (before, slice(None), after))
            cells = known.to(x.dtype) if self.ones else x[slab].where(known, 0)
            yield before, after, cells.contiguous()
