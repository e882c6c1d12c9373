"""From a dense array to its operand: held on the device if it fits there, and else streamed."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from warpfit.data.inputs.arrays import memory_order, times_power_of_two, transposed
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.inputs.disk import DiskArray, is_on_disk
from warpfit.data.operands.cells import Cells, ResidentCells, bytes_to_place, first_cell, stats_of
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make.standardisation import StandardCells, Standardisation
from warpfit.data.operands.make.values import USE_LESS, ValueChecks
from warpfit.data.operands.masked import MaskedOperand
from warpfit.data.operands.partitioned import PartitionedOperand
from warpfit.data.operands.protocols import Held
from warpfit.data.operands.sharded import ShardedOperand
from warpfit.data.operands.stream import Stream, spare_memory
from warpfit.data.operands.streamed import StreamedOperand
from warpfit.ops.tensor_stats import TensorStats
from warpfit.runtime.memory import Budget, require, room

Workspace = Callable[[Held], int]  # the least bytes that a solver needs beside the operand


class DenseBuilder:
    """It works on this process's own values and mask, in the order of their memory."""

    def __init__(self, source: CheckedInput, placement: Placement, checks: ValueChecks) -> None:
        self.dtype, self.device, self.precision, self.max_memory = placement
        self.shards, self.checks = source.shards, checks
        values = source.values.detach() if isinstance(source.values, Tensor) else source.values
        self._modes = memory_order(values)
        self.values = transposed(values, self._modes)
        self.mask = None if source.mask is None else transposed(source.mask, self._modes)
        held = bytes_to_place(self.values, self.dtype, self.device)
        held += bytes_to_place(self.mask, torch.bool, self.device)
        self._budget = Budget(self.device, self.max_memory, held)  # if the cells are resident

    def operand(self, standard: Standardisation | None, workspace: Workspace | None) -> Held:
        """Without `workspace` it is never streamed."""
        dtype, group, count = self.dtype, self.shards.group, math.prod(self.values.shape)
        with group.sharing_errors():
            cells: Cells = (
                self._resident() if workspace is None or self._fits_on_device() else self._stream()
            )
        if standard and standard.is_known and isinstance(cells, Stream) and group.size == 1:
            # Now, which spares a pass.
            standard.apply(StandardCells(cells, self._modes), 1.0, self.shards)
            standard = None
        found, hides = stats_of(cells, self.shards)
        self._refuse_bad_values(cells, found)
        incomplete, exponent = hides or found.has_nan, self.checks.exponent(found.peak)

        with group.sharing_errors():  # outside the test, since other processes may stream
            if isinstance(cells, ResidentCells):
                copies = count * dtype.itemsize * bool((exponent or standard) and not cells.is_copy)
                copies += count * (hides and found.has_nan)
                if workspace is None:
                    self._budget.require(copies, USE_LESS)
                elif not self._budget.make_room(
                    copies + workspace(self._operand(cells, 1, incomplete))
                ):
                    del cells  # before the stream looks at what is free
                    cells = self._stream()
                self._budget.held += copies

        if not hides:
            cells.drop_mask()
        elif found.has_nan:
            cells.hide_nan()
        if standard:
            standard.apply(StandardCells(cells, self._modes), found.peak, self.shards)
            found, _ = stats_of(cells, self.shards)
            exponent = self.checks.exponent_once_standard(found.peak)
        if exponent:
            cells.edit(lambda slab: times_power_of_two(slab.x, -exponent))
        least, peak = (math.ldexp(value, -exponent) for value in (found.least, found.peak))
        operand = self._operand(cells, peak, incomplete)
        operand.exponent, operand.extremes = exponent, (least, peak)
        if not exponent:
            operand.squared_norm = found.squared_norm
        return operand

    def _fits_on_device(self) -> bool:
        size = self.values.nbytes
        if self.device.type == "cpu" and is_on_disk(self.values):
            # A map needs no copy, but one that the memory cannot cache is best read in order.
            return max(size, self._budget.held) <= spare_memory(self.device, self.max_memory)
        if isinstance(self.values, DiskArray) and size > spare_memory(torch.device("cpu"), None):
            return False
        return room(self.device, self._budget.held, self.max_memory) >= self._budget.held

    def _resident(self) -> ResidentCells:
        require(self._budget.held, self.device, USE_LESS, self.max_memory)
        return ResidentCells(self.values, self.mask, self.dtype, self.device)

    def _stream(self) -> Stream:
        stream = Stream(self.values, self.mask, self.dtype, self.device, self.max_memory)
        require(stream.allocated, self.device, USE_LESS, self.max_memory)
        return stream

    def _refuse_bad_values(self, cells: Cells, found: TensorStats) -> None:
        infinite = found.peak == math.inf
        if not (infinite or (found.least < 0 and not self.checks.signed)):
            return
        with self.shards.group.sharing_errors():
            if cell := first_cell(cells, torch.isinf if infinite else lambda x: x < 0):
                place = [
                    cell[0][self._modes.index(mode)]
                    + self.shards.first * (mode == self.shards.mode)
                    for mode in range(len(self._modes))
                ]
                if infinite:
                    raise self.checks.infinite_at(place)
                raise self.checks.negative_at(place, cell[1])

    def _operand(
        self, cells: Cells, peak: float, incomplete: bool
    ) -> DenseOperand | PartitionedOperand:
        own: DenseOperand | PartitionedOperand
        if isinstance(cells, Stream):
            own = StreamedOperand(cells, self._modes, self.precision, peak, incomplete)
        else:
            ((_, x, mask),) = cells
            setting = (x, self._modes, self.precision, peak)
            own = MaskedOperand(*setting, mask) if incomplete else DenseOperand(*setting)
            own.budget = replace(self._budget)
        return own if self.shards.mode is None else ShardedOperand(own, self.shards)
