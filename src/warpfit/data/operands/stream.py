"""Cells that pass through the device in slabs, since they do not fit there."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from warpfit.data.inputs.arrays import shared
from warpfit.data.inputs.disk import DiskArray, Stored, in_memory, is_on_disk
from warpfit.data.operands.cells import Slab, bytes_to_place
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda.pinning import may_pin, pinned
from warpfit.runtime.cuda.upload import Uploader, copy_into
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import room

_SLABS_IN_ROOM, _CHUNKED_SLABS_IN_ROOM = 16, 6
_LARGEST_SLAB = 1 << 30
_AMPLE_SLICES = 16  # in a slab; a product along the cut writes more than it reads with fewer
_AMPLE_RUN = 1 << 18  # cells in a row, which a disk reads at full speed
_LEAST_RUN = 1 << 17  # that is worth a copy of its own across the bus


def axis_to_cut(array: Stored, cells: int) -> int:
    """For slabs of about that many `cells`: the slowest axis, unless it is too short."""
    shape = array.shape
    chunks = array.chunks if isinstance(array, DiskArray) else [1] * len(shape)
    is_chunked = max(chunks) > 1  # then there are no runs, and a chunk costs the same in part

    def merit(axis: int) -> tuple[float, int]:
        slices = cells * shape[axis] / math.prod(shape)
        if slices < 1:
            return 0, shape[axis]
        run = cells / math.prod(shape[:axis]) / _AMPLE_RUN if axis and not is_chunked else 1
        return min(slices / _AMPLE_SLICES, run, 1) * min(slices / chunks[axis], 1), -axis

    return max(range(len(shape)), key=merit)


def spare_memory(device: torch.device, max_memory: int | None) -> int:
    """What a stream may take. A host keeps half of its free memory for the disk's cache."""
    free = room(device, 1 << 60)
    if max_memory or is_gpu(device):
        return min(max_memory or free, free * 9 // 10)
    return free // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's, on this host


class Stream:
    """`Cells` cut along `axis`. Two buffers take turns, so a copy overlaps the last slab's kernels.

    Once a solver has made its reservation, the first slabs stay in what memory is left.
    """

    def __init__(
        self,
        values: Stored,
        mask: Stored | None,
        dtype: torch.dtype,
        device: torch.device,
        max_memory: int | None,
    ) -> None:
        self._values, self._mask, self.max_memory = values, mask, max_memory
        self.shape, self.dtype, self.device = tuple(values.shape), dtype, device
        memory, cell_bytes = spare_memory(device, max_memory), dtype.itemsize + (mask is not None)
        cells = min(memory // _SLABS_IN_ROOM, _LARGEST_SLAB) // cell_bytes
        self.axis = axis_to_cut(values, cells)
        size = self.shape[self.axis]
        self.step = min(max(cells * size // math.prod(self.shape), 1), size)
        if isinstance(values, DiskArray):
            most = memory // _CHUNKED_SLABS_IN_ROOM // cell_bytes * size // math.prod(self.shape)
            self.step = values.slices_to_read(self.axis, self.step, most)
        self._slab_cells = math.prod(self.shape) // size * self.step
        self._slab_bytes = self._slab_cells * cell_bytes
        # Beside the buffers, a slab's worth is for what is made from a slab.
        self.allocated = 3 * self._slab_bytes
        self._spare, self._reserved, self._lent = memory - self.allocated, 0, 0
        self._edits: list[Callable[[Slab], object]] = []
        self._hides_nan = False
        self._kept: list[Slab] = []
        self._most_kept = 0
        self._buffers: list[dict[torch.dtype, Tensor]] = [{}, {}]
        if is_gpu(device):
            self._uploader = Uploader(self._slab_bytes // 4)
            self._copier = torch.cuda.Stream(device)
            self._pinned: dict[int, bool] = {}  # by an array's id, once it has been tried
            self._last_turn = torch.cuda.current_stream(device).record_event()

    @property
    def slab_shapes(self) -> set[tuple[int, ...]]:
        sizes = {self.step, (self.shape[self.axis] - 1) % self.step + 1}
        return {(*self.shape[: self.axis], n, *self.shape[self.axis + 1 :]) for n in sizes}

    @property
    def lendable(self) -> int:
        return self._spare - self._reserved

    def reserve(self, needed: int) -> None:
        """Leave that many bytes free from now on."""
        self._reserved, self._lent = max(self._reserved, needed), 0
        self._give_way()

    @contextmanager
    def reserving(self) -> Iterator[None]:
        """What is reserved within the block is free again after it."""
        before = self._reserved
        yield
        self._reserved = before

    def lend(self, needed: int) -> bool:
        """Leave that many more free, if there are so many."""
        if self._lent < needed <= self.lendable:
            self._lent = needed
            self._give_way()
        return needed <= self.lendable

    def _give_way(self) -> None:
        block, free = self._slab_bytes, self.lendable - self._lent
        if is_gpu(self.device):  # PyTorch rounds blocks up, and holds on to some freed ones
            block, free = block + min(block // 4, 4 << 20), free - block
        self._most_kept = max(free, 0) // block if self._reserved else 0
        if len(self._kept) > self._most_kept:
            del self._kept[self._most_kept :]
            if is_gpu(self.device):  # or the blocks would stay ours, too small to be used
                torch.cuda.empty_cache()

    def edit(self, change: Callable[[Slab], object]) -> None:
        self._edits.append(change)
        self._kept.clear()

    def hide_nan(self) -> None:
        self._hides_nan = True
        self._kept.clear()

    def drop_mask(self) -> None:
        self._mask = None
        self._kept.clear()

    def __iter__(self) -> Iterator[Slab]:
        for number in range(ceil_div(self.shape[self.axis], self.step)):
            if number < len(self._kept):
                yield self._kept[number]
            elif number < self._most_kept:
                self._kept.append(self._load(number, {}))
                yield self._kept[number]
            else:
                self._buffers.reverse()
                yield self._load(number, self._buffers[0])

    def _load(self, number: int, buffers: dict[torch.dtype, Tensor]) -> Slab:
        window = [slice(None)] * len(self.shape)
        window[self.axis] = slice(number * self.step, (number + 1) * self.step)

        def placed(array: Stored, dtype: torch.dtype, *, own: bool) -> Tensor:
            source = array[*window]
            copied = own or bytes_to_place(source, dtype, self.device)
            source = shared(in_memory(source))
            if not copied:
                return torch.as_tensor(source)
            if is_new := dtype not in buffers:
                buffers[dtype] = torch.empty(self._slab_cells, dtype=dtype, device=self.device)
            target = buffers[dtype][: math.prod(source.shape)].view(source.shape)
            if is_gpu(self.device) and not (isinstance(source, Tensor) and is_gpu(source.device)):
                run = math.prod(source.shape[self.axis :])
                direct = (run >= _LEAST_RUN or not self.axis) and self._is_pinned(array)
                with self._copying(is_new):
                    if direct and isinstance(source, Tensor):
                        self._uploader.fill_from_pinned(target, source, run)
                    else:
                        self._uploader.fill(target, source)
            else:
                copy_into(target, source)
            return target

        x = placed(self._values, self.dtype, own=bool(self._edits))
        mask = None if self._mask is None else placed(self._mask, torch.bool, own=self._hides_nan)
        if is_gpu(self.device):
            torch.cuda.current_stream(self.device).record_event(self._last_turn)
        if mask is not None and self._hides_nan:
            mask &= x == x
        slab = Slab(tuple(window), x, mask)
        for change in self._edits:
            change(slab)
        return slab

    def _is_pinned(self, array: Stored) -> bool:
        """Pin it as soon as that is safe, which for a map is after a pass over it."""
        if id(array) not in self._pinned and not isinstance(array, DiskArray):
            whole = shared(array)
            if isinstance(whole, Tensor) and may_pin(whole, self.device, mapped=is_on_disk(array)):
                self._pinned[id(array)] = pinned(whole, self.device, self)
        return self._pinned.get(id(array), False)

    @contextmanager
    def _copying(self, is_new: bool) -> Iterator[None]:
        """A buffer's readers were launched before the last load, but new memory's may be later."""
        working = torch.cuda.current_stream(self.device)
        self._copier.wait_event(working.record_event() if is_new else self._last_turn)
        try:
            with torch.cuda.stream(self._copier):
                yield
        finally:  # after an error too, since the buffer will be freed
            working.wait_stream(self._copier)
