"""From a dense array to its operand: held on the device if it fits there, and else streamed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from warpfit.data.inputs.arrays import memory_order, transposed
from warpfit.data.inputs.disk import DiskArray, is_on_disk
from warpfit.data.inputs.shards import Shards
from warpfit.data.operands.cells import Cells, Held, Stored, bytes_to_place, first_cell, stats_of
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make.standard import Standard
from warpfit.data.operands.make.values import LESS, Rules, exponent_for
from warpfit.data.operands.masked import MaskedOperand
from warpfit.data.operands.partitioned import Dense
from warpfit.data.operands.protocols import Operand, times_power_of_two
from warpfit.data.operands.sharded import ShardedOperand
from warpfit.data.operands.stream import Stream, spare_memory
from warpfit.data.operands.streamed import StreamedOperand
from warpfit.ops.tensor_stats import TensorStats
from warpfit.runtime.memory import require, room
from warpfit.runtime.precision import Precision

Needs = Callable[[Operand], int]  # the least bytes that a solver must have beside the operand


@dataclass
class DenseSource:
    """`values` and `mask` are this process's own."""

    values: Stored
    mask: Stored | None
    shards: Shards
    rules: Rules
    device: torch.device
    precision: Precision
    budget: int | None

    def __post_init__(self) -> None:
        self._modes = memory_order(self.values)
        self.values = transposed(self.values, self._modes)
        self.mask = None if self.mask is None else transposed(self.mask, self._modes)
        self._allocated = bytes_to_place(self.values, self.rules.dtype, self.device)
        self._allocated += bytes_to_place(self.mask, torch.bool, self.device)

    def operand(self, standard: Standard | None, needs: Needs | None) -> Operand:
        """Without `needs` it is never streamed."""
        dtype, group, count = self.rules.dtype, self.shards.group, math.prod(self.values.shape)
        with group.together():
            cells: Cells = self._held() if needs is None or self._can_be_held() else self._stream()
        found, hides = stats_of(cells, self.shards)
        self._refuse_bad_values(cells, found)
        incomplete, exponent = hides or found.has_nan, self.rules.exponent(found.peak)

        with group.together():  # outside the test, since other processes may stream
            if isinstance(cells, Held):
                copies = count * dtype.itemsize * bool((exponent or standard) and not cells.is_copy)
                copies += count * (hides and found.has_nan)
                if needs is None:
                    require(copies, self.device, LESS, self.budget, self._allocated)
                elif not self._has_room(copies + needs(self._operand(cells, 1, incomplete))):
                    del cells  # before the stream looks at what is free
                    cells = self._stream()
                self._allocated += copies

        if not hides:
            cells.drop_mask()
        elif found.has_nan:
            cells.hide_nan()
        if standard:
            standard.apply(cells, self._modes, found.peak, self.shards)
            found, _ = stats_of(cells, self.shards)
            if found.peak == math.inf:
                raise ValueError(f"{self.rules.name} overflows once it is centred and scaled")
            exponent = exponent_for(found.peak, dtype)
        if exponent:
            cells.edit(lambda slab: times_power_of_two(slab.x, -exponent))
        least, peak = (math.ldexp(value, -exponent) for value in (found.least, found.peak))
        operand = self._operand(cells, peak, incomplete)
        operand.exponent, operand.extremes = exponent, (least, peak)
        if not exponent:
            operand.squared_norm = found.squared_norm
        return operand

    def _can_be_held(self) -> bool:
        size = self.values.nbytes
        if self.device.type == "cpu" and is_on_disk(self.values):
            # A map needs no copy, but one that the memory cannot cache is best read in order.
            return max(size, self._allocated) <= spare_memory(self.device, self.budget)
        if isinstance(self.values, DiskArray) and size > spare_memory(torch.device("cpu"), None):
            return False
        return room(self.device, self._allocated, self.budget) >= self._allocated

    def _has_room(self, needed: int) -> bool:
        spare = None if self.budget is None else self.budget - self._allocated
        return room(self.device, needed, spare) >= needed

    def _held(self) -> Held:
        require(self._allocated, self.device, LESS, self.budget)
        return Held(self.values, self.mask, self.rules.dtype, self.device)

    def _stream(self) -> Stream:
        stream = Stream(self.values, self.mask, self.rules.dtype, self.device, self.budget)
        require(stream.allocated, self.device, LESS, self.budget)
        return stream

    def _refuse_bad_values(self, cells: Cells, found: TensorStats) -> None:
        infinite = found.peak == math.inf
        if not (infinite or (found.least < 0 and not self.rules.signed)):
            return
        with self.shards.group.together():
            if cell := first_cell(cells, torch.isinf if infinite else lambda x: x < 0):
                place = [
                    cell[0][self._modes.index(mode)]
                    + self.shards.first * (mode == self.shards.mode)
                    for mode in range(len(self._modes))
                ]
                if infinite:
                    raise self.rules.infinite_at(place)
                raise self.rules.negative_at(place, cell[1])

    def _operand(self, cells: Cells, peak: float, incomplete: bool) -> Dense:
        own: Dense
        if isinstance(cells, Stream):
            own = StreamedOperand(cells, self._modes, self.precision, peak, incomplete)
        else:
            ((_, x, mask),) = cells
            setting = (x, self._modes, self.precision, peak)
            own = MaskedOperand(*setting, mask) if incomplete else DenseOperand(*setting)
            own.allocated = self._allocated
        own.budget = self.budget
        return own if self.shards.mode is None else ShardedOperand(own, self.shards)
