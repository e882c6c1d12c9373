"""Dense cells on a device, and passes over them that need no model."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import needs_copy, to_tensor
from warpfit.data.inputs.disk import DiskArray, Stored, in_memory
from warpfit.data.inputs.shards import Shards
from warpfit.ops.observed import slab_cells
from warpfit.ops.tensor_stats import TensorStats, tensor_stats
from warpfit.runtime.slabs import slabs


class Slab(NamedTuple):
    window: tuple[slice, ...]  # where it lies among the cells
    x: Tensor  # contiguous, like the mask
    mask: Tensor | None

    def hiding_nan(self) -> "Slab":
        assert self.mask is not None
        return self._replace(mask=self.x.isnan().logical_not_().logical_and_(self.mask))


class Cells(Protocol):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __iter__(self) -> Iterator[Slab]:
        """Each is valid until the next. Its axes go from the slowest in memory to the fastest."""

    def edit(self, change: Callable[[Slab], object]) -> None:
        """From now on, the values are those that `change` leaves, in place, in a copy."""

    def hide_nan(self) -> None:
        """From now on, the mask is False at NaN."""

    def drop_mask(self) -> None: ...


def bytes_to_place(array: Stored | None, dtype: torch.dtype, device: torch.device) -> int:
    if array is None:
        return 0
    if isinstance(array, DiskArray):
        converted = device.type == "cpu" and str(dtype) != f"torch.{array.dtype}"
        return math.prod(array.shape) * (dtype.itemsize + converted * array.dtype.itemsize)
    return math.prod(array.shape) * dtype.itemsize * needs_copy(array, dtype, device)


class ResidentCells:
    """`Cells` that are all on the device, as one slab."""

    def __init__(
        self, values: Stored, mask: Stored | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shape, self.dtype, self.device = tuple(values.shape), dtype, device
        self.is_copy = bytes_to_place(values, dtype, device) > 0
        self.slab = Slab(
            (slice(None),) * len(self.shape),
            to_tensor(in_memory(values), dtype, device),
            None if mask is None else to_tensor(in_memory(mask), torch.bool, device),
        )

    def __iter__(self) -> Iterator[Slab]:
        yield self.slab

    def edit(self, change: Callable[[Slab], object]) -> None:
        if not self.is_copy:
            self.slab, self.is_copy = self.slab._replace(x=self.slab.x.clone()), True
        change(self.slab)

    def hide_nan(self) -> None:
        self.slab = self.slab.hiding_nan()

    def drop_mask(self) -> None:
        self.slab = self.slab._replace(mask=None)


def stats_of(cells: Cells, shards: Shards) -> tuple[TensorStats, bool]:
    """Of all processes' cells, and whether a mask hides any."""
    with shards.group.sharing_errors():  # a file may turn out to be damaged
        found = [
            (tensor_stats(x, mask), mask is not None and not mask.all()) for _, x, mask in cells
        ]
    shared = shards.group.all_gather([] if shards.idle else found)
    parts, hides = zip(*(pair for pairs in shared for pair in pairs), strict=True)
    peaks, squares, nans, lows = zip(*parts, strict=True)
    return TensorStats(max(peaks), sum(squares), any(nans), min(lows)), any(hides)


def first_cell(cells: Cells, test: Callable[[Tensor], Tensor]) -> tuple[list[int], float] | None:
    """The place and the value of an observed cell that meets the test."""
    for window, x, mask in cells:
        for piece in slabs(x.shape, slab_cells(x)):
            found = test(x[piece]) if mask is None else test(x[piece]) & mask[piece]
            if found.any():
                inside = np.unravel_index(int(found.byte().argmax()), found.shape)
                nested = zip(window, piece, inside, strict=True)
                place = [(a.start or 0) + (b.start or 0) + int(c) for a, b, c in nested]
                return place, float(x[piece][inside])
    return None
