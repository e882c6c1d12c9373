"""A block of rows on a GPU: its memory, laid out as in problem.cuh, and its launches."""

from struct import Struct

import torch
from torch import Tensor

from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.kernels import Kernels
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc

_HEADER_BYTES = 8 * 4 + 2 * 4 * 3 * config.MOST_BINS
_STRETCH_BYTES = 8 + 4 * config.MOST_BINS
_SUMMARY = Struct(f"4q{config.MOST_BINS}i")  # the start of the header
_FIXED_BYTES = 2048  # the header, the first stretch, and the allocator's rounding
_BYTES_A_ROW = 17  # `Row`, a place in the order, and a share of a stretch


def bytes_for(rows: int) -> int:
    return _FIXED_BYTES + _BYTES_A_ROW * rows


def rows_within(budget: int) -> int:
    return (budget - _FIXED_BYTES) // _BYTES_A_ROW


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
        count, spec, a_entries = len(rows), kernels.spec, a.columns.numel()
        per_block = config.rows_per_block(count, a_entries / a.shape[0], spec)
        per_stretch = config.rows_per_stretch(count, spec)
        stretches = ceil_div(count, per_stretch)
        records = _HEADER_BYTES + _STRETCH_BYTES * stretches
        self._memory = torch.zeros(records + 16 * count, dtype=torch.uint8, device=pointers.device)
        self._kernels, self._device, start = kernels, pointers.get_device(), self._memory.data_ptr()
        self._count, self._stretches, self._records = count, stretches, records
        self._index, self._most_set_aside = pointers.dtype, most_set_aside
        self._measure = (kernels.measure, ceil_div(count, per_block))
        self._problem = (
            a.pointers.data_ptr() + rows.start * a.pointers.itemsize,
            a.columns.data_ptr(),
            b.pointers.data_ptr(),
            b.columns.data_ptr(),
            *(a.shape[0], a_entries, b.shape[0], b.columns.numel(), b.shape[1]),
            *(count, per_block, per_stretch, most_set_aside, top_k or 2**31 - 1),
            *(start, start + _HEADER_BYTES, start + records, start + records + 12 * count),
            pointers.data_ptr() + rows.start * pointers.itemsize,
        )

    def count(self, check: bool, outputs_before: int) -> int | None:
        """Write the pointers, and return the outputs; or None if the `check` of a and b fails."""
        kernels, symbolic = self._kernels, self._kernels.symbolic
        size = max(self._problem[4:8])
        launches = [(kernels.check, config.scanning_blocks(size, kernels.spec))] if check else []
        launches += (
            self._measure,
            (symbolic.tally, self._stretches),
            (symbolic.place, self._stretches),
        )
        # The host has not seen these bins, so blocks stay and take rows until none is left.
        launches += [(k.entry, min(self._count, k.most_blocks)) for k in symbolic.row_kernels]
        return self._finish_binning(launches, 0, outputs_before)

    def recount(self) -> "Workspace":
        """Bin the rows by pointers that are there already."""
        self._finish_binning([self._measure], 1, 0)
        return self

    def _finish_binning(
        self, launches: list[tuple[rtc.Entry, int]], summed: int, outputs_before: int
    ) -> int | None:
        numeric = self._kernels.numeric
        launches += (numeric.tally, self._stretches), (numeric.place, self._stretches)
        rtc.launch_in_turn(launches, self._device, *self._problem, summed, outputs_before)
        summary = self._memory[: _SUMMARY.size].cpu().numpy().data
        malformed, disorder, outputs, heavy_rows, *sizes = _SUMMARY.unpack(summary)
        self.has_set_aside = 0 < heavy_rows <= self._most_set_aside
        self._numeric = [
            (kernel.entry, min(tasks, kernel.most_blocks))
            for kernel in numeric.row_kernels
            if (tasks := sum([ceil_div(sizes[i], teams) for i, teams in kernel.teams if sizes[i]]))
        ]
        return None if malformed or disorder else outputs

    def heavy_rows(self) -> Tensor:
        products = self._memory[self._records :].view(torch.int32)[: 3 * self._count : 3]
        return (products == config.MANY_PRODUCTS).nonzero()[:, 0]

    def _run_numeric(self, a: Csr, b: Csr, *outputs: Tensor | None) -> None:
        addresses = [0 if x is None else x.data_ptr() for x in (a.values, b.values, *outputs)]
        rtc.launch_in_turn(self._numeric, self._device, *self._problem, 1, 0, *addresses)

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
