"""A block of rows on a GPU: its memory, laid out as in problem.cuh, and its launches."""

from functools import lru_cache
from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.kernels import Kernels, Pass
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.cuda.mailbox import Mailbox
from warpfit.runtime.device import DeviceSpec

_HEADER_BYTES = 8 * 5 + 2 * 4 * 3 * config.MOST_BINS
_SUMMARY = Struct("7q")
_FIXED_BYTES = 1536  # the header, the first stretch, and the allocator's rounding
_BYTES_A_ROW = 20  # `Row`, a place in the order, its bin, and a share of the twins and stretches


def bytes_for(rows: int) -> int:
    return _FIXED_BYTES + _BYTES_A_ROW * rows


def rows_within(budget: int) -> int:
    return (budget - _FIXED_BYTES) // _BYTES_A_ROW


class _Layout(NamedTuple):
    """All that follows from the sizes."""

    sharing: tuple[int, int, int]  # the rows in hand, of a measuring block, and of a stretch
    checking_blocks: int
    measuring_blocks: int
    stretches: int
    twin_bits: int  # their offset in bytes, or 0 for none
    rows: int  # the offset of the rows' records. All before it starts as zeros.


@lru_cache(maxsize=256)
def _layout(count: int, sizes: tuple[int, int, int, int], spec: DeviceSpec) -> _Layout:
    a_rows, a_entries, b_rows, b_entries = sizes
    per_block = config.rows_per_block(count, a_entries / a_rows, spec)
    per_stretch = config.rows_per_stretch(count, spec)
    stretches = ceil_div(count, per_stretch)
    twin_words = config.twin_words(count, b_rows, b_entries)
    twin_bits = _HEADER_BYTES + 8 * stretches
    return _Layout(
        (count, per_block, per_stretch),
        config.scanning_blocks(max(sizes), spec),
        config.measuring_blocks(count, per_block),
        stretches,
        twin_bits if twin_words else 0,
        twin_bits + 4 * twin_words,
    )


def _side_by_side(step: Pass, long_tasks: int, short_tasks: int) -> list[tuple[rtc.Entry, int]]:
    short_blocks = min(short_tasks, step.short.most_blocks)
    if not long_tasks:
        return [(step.short.entry, short_blocks)] if short_tasks else []
    long = (step.long.entry, min(long_tasks, step.long.most_blocks))
    return [long, (step.overlapping, short_blocks)] if short_tasks else [long]


class Workspace:
    """If at most `most_set_aside` rows are heavy, it leaves those out, as if they were empty."""

    def __init__(
        self,
        a: Csr,
        b: Csr,
        pointers: Tensor,
        rows: range,
        kernels: Kernels,
        most_set_aside: int = 0,
        top_k: int | None = None,
    ) -> None:
        count, sizes = len(rows), (a.shape[0], a.columns.numel(), b.shape[0], b.columns.numel())
        self._layout = layout = _layout(count, sizes, kernels.spec)
        self._memory = pointers.new_empty((layout.rows + 17 * count) // 4 + 1, dtype=torch.int32)
        self._kernels, self._device, start = kernels, pointers.get_device(), self._memory.data_ptr()
        rtc.clear(kernels.measure.module, self._device, start, layout.rows)
        self._count, self._index, self._most_set_aside = count, pointers.dtype, most_set_aside
        self._many_twins = config.TWIN_SHARE * sizes[2]
        b_columns, records = b.columns.data_ptr(), start + layout.rows
        self._problem = (
            a.pointers.data_ptr() + rows.start * a.pointers.itemsize,
            a.columns.data_ptr(),
            b.pointers.data_ptr(),
            b_columns,
            *sizes,
            b.shape[1],
            0 if b_columns % 16 else sizes[3] // 4 * 4,
            *layout.sharing,
            most_set_aside,
            top_k or 2**31 - 1,
            start,
            layout.twin_bits and start + layout.twin_bits,
            start + _HEADER_BYTES,
            *(records, records + 12 * count, records + 16 * count),
            pointers.data_ptr() + rows.start * pointers.itemsize,
        )

    def count(self, check: bool, outputs_before: int) -> int | None:
        """Write the pointers, and return the outputs; or None if the `check` of a and b fails."""
        symbolic = self._kernels.symbolic
        # The host has not seen these bins, so blocks stay and take rows until none is left.
        counting = _side_by_side(symbolic, self._count, self._count)
        return self._bin(
            check, [(symbolic.place, self._layout.stretches), *counting], outputs_before
        )

    def recount(self, check: bool = False) -> "Workspace":
        """Bin the rows by pointers that are there already. Only a `check` finds the twins."""
        self._bin(check, [], 0)
        return self

    def _bin(
        self, check: bool, counting: list[tuple[rtc.Entry, int]], outputs_before: int
    ) -> int | None:
        layout, numeric = self._layout, self._kernels.numeric
        checking, box = layout.checking_blocks if check else 0, Mailbox.take(self._memory.device)
        launches = (
            (self._kernels.measure, checking + layout.measuring_blocks),
            *counting,
            (numeric.tally, layout.stretches),
            (numeric.place, layout.stretches),
        )
        rtc.launch_in_turn(
            launches,
            self._device,
            *self._problem,
            box.address,
            checking,
            not counting,
            outputs_before,
        )
        malformed, disorder, outputs, heavy_rows, twins, long, short = box.collect(_SUMMARY)
        self.has_set_aside = 0 < heavy_rows <= self._most_set_aside
        step = self._kernels.joining if twins >= self._many_twins else numeric
        self._numeric = _side_by_side(step, long, short)
        return None if malformed or disorder else outputs

    def heavy_rows(self) -> Tensor:
        products = self._memory[self._layout.rows // 4 :][: 3 * self._count : 3]
        return (products == config.MANY_PRODUCTS).nonzero()[:, 0]

    def _run_numeric(self, a: Csr, b: Csr, *outputs: Tensor | None) -> None:
        addresses = [0 if x is None else x.data_ptr() for x in (a.values, b.values, *outputs)]
        rtc.launch_in_turn(self._numeric, self._device, *self._problem, 0, 0, 1, 0, *addresses)

    def count_above(self, a: Csr, b: Csr, threshold: Tensor) -> Tensor:
        """The entries that each row would keep."""
        counts = self._memory.new_zeros(self._count, dtype=self._index)
        self._run_numeric(a, b, None, None, None, threshold, counts)
        return counts

    def compute(
        self,
        a: Csr,
        b: Csr,
        c: Csr,
        known_columns: Tensor | None = None,
        threshold: Tensor | None = None,
    ) -> None:
        self._run_numeric(a, b, known_columns, c.columns, c.values, threshold, None)
