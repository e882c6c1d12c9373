"""A block of rows on a GPU: its memory, laid out as in problem.cuh, and its launches."""

from struct import Struct

import torch
from torch import Tensor

from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.kernels import Kernels, Pass
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.cuda.mailbox import Mailbox

_HEADER_BYTES = 8 * 6 + 2 * 4 * 3 * config.MOST_BINS
_SUMMARY = Struct(f"5q{config.MOST_BINS}i")  # the start of the header
_FIXED_BYTES = 1536  # the header, the first stretch, and the allocator's rounding
_BYTES_A_ROW = 20  # `Row`, a place in the order, its bin, and a share of the twins and stretches


def bytes_for(rows: int) -> int:
    return _FIXED_BYTES + _BYTES_A_ROW * rows


def rows_within(budget: int) -> int:
    return (budget - _FIXED_BYTES) // _BYTES_A_ROW


def _sizes(x: Csr) -> tuple[int, int]:
    return x.shape[0], x.columns.numel()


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
        count, spec, sizes = len(rows), kernels.spec, (*_sizes(a), *_sizes(b))
        per_block = config.rows_per_block(count, sizes[1] / sizes[0], spec)
        per_stretch = config.rows_per_stretch(count, spec)
        stretches = ceil_div(count, per_stretch)
        twin_words, twins = config.twin_words(count, *sizes[2:]), _HEADER_BYTES + 8 * stretches
        records = twins + 4 * twin_words
        self._memory = pointers.new_empty((records + 17 * count) // 4 + 1, dtype=torch.int32)
        self._kernels, self._device, start = kernels, pointers.get_device(), self._memory.data_ptr()
        rtc.clear(kernels.check.module, self._device, start, records)
        self._count, self._stretches, self._records = count, stretches, records
        self._index, self._most_set_aside = pointers.dtype, most_set_aside
        self._many_twins = config.TWIN_SHARE * b.shape[0]
        self._check = (kernels.check, config.scanning_blocks(max(sizes), spec))
        self._measure = (kernels.measure, config.measuring_blocks(count, per_block))
        b_columns = b.columns.data_ptr()
        self._problem = (
            a.pointers.data_ptr() + rows.start * a.pointers.itemsize,
            *(a.columns.data_ptr(), b.pointers.data_ptr(), b_columns, *sizes, b.shape[1]),
            0 if b_columns % 16 else sizes[3] // 4 * 4,
            *(count, per_block, per_stretch, most_set_aside, top_k or 2**31 - 1),
            *(start, start + twins if twin_words else 0, start + _HEADER_BYTES),
            *(start + records, start + records + 12 * count, start + records + 16 * count),
            pointers.data_ptr() + rows.start * pointers.itemsize,
        )

    def count(self, check: bool, outputs_before: int) -> int | None:
        """Write the pointers, and return the outputs; or None if the `check` of a and b fails."""
        symbolic, count = self._kernels.symbolic, self._count
        launches = [self._check] if check else []
        launches += self._measure, (symbolic.place, self._stretches)
        # The host has not seen these bins, so blocks stay and take rows until none is left.
        launches += _side_by_side(symbolic, count, count)
        return self._finish_binning(launches, 0, outputs_before)

    def recount(self, check: bool = False) -> "Workspace":
        """Bin the rows by pointers that are there already. Only a `check` finds the twins."""
        self._finish_binning([self._check, self._measure] if check else [self._measure], 1, 0)
        return self

    def _finish_binning(
        self, launches: list[tuple[rtc.Entry, int]], summed: int, outputs_before: int
    ) -> int | None:
        numeric, box = self._kernels.numeric, Mailbox.take(self._memory.device)
        launches += (numeric.tally, self._stretches), (numeric.place, self._stretches)
        rtc.launch_in_turn(
            launches, self._device, *self._problem, box.address, summed, outputs_before
        )
        malformed, disorder, outputs, heavy_rows, twins, *sizes = box.collect(_SUMMARY)
        if twins >= self._many_twins:
            numeric = self._kernels.joining
        self.has_set_aside = 0 < heavy_rows <= self._most_set_aside
        self._numeric = _side_by_side(
            numeric, numeric.long.tasks(sizes), numeric.short.tasks(sizes)
        )
        return None if malformed or disorder else outputs

    def heavy_rows(self) -> Tensor:
        products = self._memory[self._records // 4 :][: 3 * self._count : 3]
        return (products == config.MANY_PRODUCTS).nonzero()[:, 0]

    def _run_numeric(self, a: Csr, b: Csr, *outputs: Tensor | None) -> None:
        addresses = [0 if x is None else x.data_ptr() for x in (a.values, b.values, *outputs)]
        rtc.launch_in_turn(self._numeric, self._device, *self._problem, 0, 1, 0, *addresses)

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
