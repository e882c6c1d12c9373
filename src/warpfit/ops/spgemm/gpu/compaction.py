"""Flags for the places of a result that products reach, and the matrix of those places."""

from struct import Struct

import torch
from torch import Tensor

from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.kernels import compaction_for
from warpfit.ops.spgemm.result import allocate
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.cuda.mailbox import Mailbox
from warpfit.runtime.device import DeviceSpec

_MOST_STRETCHES = config.SCANNING_THREADS
_SUMMARY = Struct(f"{1 + _MOST_STRETCHES}q")
_FAULT_BYTES = 16


class Flags:
    """The memory that compact.cu describes. It has the faults of the patterns too."""

    def __init__(self, places: int, device: torch.device) -> None:
        self._places, self._words = places, places // 8 + 1
        size = _FAULT_BYTES + 8 * _MOST_STRETCHES + 12 * self._words
        self._memory = torch.zeros(size, dtype=torch.uint8, device=device)
        self.faults = self._memory.data_ptr()
        self._totals = self.faults + _FAULT_BYTES
        self.reached = self._totals + 8 * _MOST_STRETCHES

    def compact(
        self, sums: Tensor, pattern: Csr | None, a: Csr, b: Csr, spec: DeviceSpec
    ) -> Csr | None:
        """The product of `a` and `b`, or None after a fault. With no `pattern`, rows are dense."""
        count, compact = compaction_for(sums.dtype, a.pointers.dtype, spec)
        device, rows, words = sums.get_device(), a.shape[0], self._words
        per_stretch = max(ceil_div(words, _MOST_STRETCHES), count.threads)
        box = Mailbox.take(sums.device)
        arguments = (
            *(self.faults, self.reached, self._places, per_stretch, rows, b.shape[1]),
            *(self.reached + 8 * words, self._totals, box.address),
            *((pattern.pointers.data_ptr(), pattern.columns.data_ptr()) if pattern else (0, 0)),
            sums.data_ptr(),
        )
        rtc.launch_in_turn([(count, ceil_div(words, per_stretch))], device, *arguments)
        pointers = a.pointers.new_empty(rows + 1)
        failed, *totals = box.collect(_SUMMARY)
        if failed:
            return None
        c = allocate(pointers, sum(totals), a, b)
        launch = [(compact, config.scanning_blocks(max(self._places, rows), spec))]
        rtc.launch_in_turn(launch, device, *arguments, *[array.data_ptr() for array in c[:3]])
        return c
