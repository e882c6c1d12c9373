"""Descent on streamed data, in one pass an iteration.

A slab's rows of W depend on that slab alone. So while it is on the device they are updated, and
their share of H's products is taken. W itself may then wait on the host, as the data does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from warpfit.data.operands.partitioned import SlabbedOperand
from warpfit.data.operands.protocols import MttkrpOperand, NmfOperand
from warpfit.ops import nmf_update
from warpfit.runtime.cuda.conveyor import IN_FLIGHT, Conveyor
from warpfit.solvers.nmf.ensemble.descent import Descent, Edit
from warpfit.solvers.nmf.ensemble.stack import Stack, padded
from warpfit.solvers.nmf.problem import product
from warpfit.solvers.nmf.start import repeated


def by_samples(operand: NmfOperand) -> SlabbedOperand | None:
    """The operand, if it comes in slabs of samples."""
    return operand if isinstance(operand, SlabbedOperand) and operand.cut == 0 else None


def _bytes_for_slabs(operand: NmfOperand, columns: int) -> int:
    """Blocks of W in flight, a block's units and products, and H with its sums in float64."""
    assert isinstance(operand, SlabbedOperand)
    width, size = padded(columns, operand.device), max(operand.slab_sizes)
    factors = (IN_FLIGHT * columns + width) * size + 10 * width * operand.shape[1]
    return factors * operand.dtype.itemsize + operand.slab_workspace(width, [0, 1])


class DescentBySlabs(Descent):
    """W is in blocks, one for each slab. Its stack has no rows, but the sums of all the blocks."""

    _operand: SlabbedOperand

    @staticmethod
    def bytes_needed(operand: NmfOperand, columns: int) -> int:
        w = columns * operand.shape[0] * operand.dtype.itemsize
        return w + _bytes_for_slabs(operand, columns)

    def _first_stacks(self, pattern: Tensor, h: Tensor) -> tuple[Stack, Stack]:
        nmf_update.compile_descents(self._rules, h, moves=False)
        sizes, self._conveyor = self._operand.slab_sizes, Conveyor(h.device, "factors")
        spans = zip(accumulate([0, *sizes]), sizes, strict=False)
        self._blocks = [self._stored(repeated(pattern, *span)) for span in spans]
        return self._stack(h.new_empty(len(h), 0)), self._stack_of_h(h)

    def _stored(self, block: Tensor) -> Tensor:
        return block

    @contextmanager
    def _on_device(self, number: int) -> Iterator[Tensor]:
        """A block, whose changes are kept."""
        (values,) = self._conveyor.fetch(block := self._blocks[number])
        yield values
        self._conveyor.send(values, block)

    def _visit(self, number: int, slab: MttkrpOperand, totals: Tensor, *, relaxed: bool) -> None:
        with self._on_device(number) as values:
            w = self._stack(values)
            self._update(w, product(slab, self.h.multipliers, 0), 0, relaxed=relaxed)
        totals.addcmul_(product(slab, w.multipliers, 1)[: len(totals)], w.lengths)
        self.w.grams += w.grams
        self.w.gradient_norms += w.gradient_norms

    def iterate(self, *, relaxed: bool) -> None:
        totals, parts = torch.zeros_like(self.h.values, dtype=torch.float64), self._operand.parts()
        self.w.grams.zero_()
        self.w.gradient_norms.zero_()
        for number in range(len(self._blocks)):  # with no name that holds on to the last slab
            self._visit(number, next(parts)[1].operand, totals, relaxed=relaxed)
        self._conveyor.finish()
        products = totals.mul_(self.w.inverse_lengths).to(self._operand.dtype)
        self._update(self.h, products, 1, relaxed=relaxed)

    def _edit(self, of_w: Edit, of_h: Edit) -> None:
        for number, block in enumerate(self._blocks):
            self._blocks[number] = self._edited(block, of_w)
        self._conveyor.finish()
        self.h = self._stack_of_h(of_h(self.h.values))
        self.w = self._stack(self.h.values.new_empty(self.layout.columns, 0))

    def _edited(self, block: Tensor, edit: Edit) -> Tensor:
        return edit(block)


class DescentFromHost(DescentBySlabs):
    """W's blocks pass through the device too."""

    bytes_needed = staticmethod(_bytes_for_slabs)

    def _stored(self, block: Tensor) -> Tensor:
        return self._conveyor.pinned_copy(block)

    def _edited(self, block: Tensor, edit: Edit) -> Tensor:
        self._conveyor.send(values := edit(*self._conveyor.fetch(block)), block[: len(values)])
        return block[: len(values)]
