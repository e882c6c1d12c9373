"""A sparse tensor whose entries do not fit on its device, and pass through it in slabs."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from warpfit.data.operands.entries import Entries
from warpfit.data.operands.partitioned import Part, SlabbedOperand
from warpfit.data.operands.protocols import TtmOperand
from warpfit.data.operands.shelf import Shelf, Shelved
from warpfit.data.operands.sparse import SparseOperand
from warpfit.ops.multilinear import Matrices, without
from warpfit.runtime.memory import Budget


@dataclass
class SparseSlab:
    """The entries of the slices from `first` on, which count from 0 here."""

    first: int
    shape: tuple[int, ...]
    count: int
    dtype: torch.dtype
    device: torch.device
    shelf: Shelf
    orders: dict[int, tuple[Shelved, Shelved]]  # as `Entries.by` gives them; at first only mode 0's
    holes: Shelved  # the indices of its missing cells


class SlabEntries(Entries):
    """For one pass. A product brings only its own order to the device, and each is sorted once."""

    def __init__(self, slab: SparseSlab) -> None:
        self.shape, self.count = slab.shape, slab.count
        self.dtype, self.device = slab.dtype, slab.device
        self._slab, self._orders, self._matrices = slab, {}, {}

    def _sorted(self, mode: int) -> tuple[Tensor, Tensor]:
        slab = self._slab
        if mode in slab.orders:
            return slab.orders[mode][0](), slab.orders[mode][1]()
        indices, values = super()._sorted(mode)
        slab.orders[mode] = slab.shelf.put(indices), slab.shelf.put(values)
        return indices, values


class StreamedSparseOperand(SlabbedOperand):
    """`operand_of` makes a slab's operand, which is incomplete for all slabs or for none."""

    def __init__(
        self,
        slabs: list[SparseSlab],
        shape: tuple[int, ...],
        cut: int,
        operand_of: Callable[[SparseSlab], SparseOperand],
    ) -> None:
        incomplete = operand_of(slabs[0]).missing is not None
        super().__init__(cut, [*range(len(shape))], "highest", incomplete)
        self._slabs, self._operand_of, self.shape = slabs, operand_of, shape
        self._filling: tuple[Tensor, Matrices] | None = None  # a model for the missing cells
        largest = max(slabs, key=lambda s: s.count), max(slabs, key=lambda s: s.shape[cut])
        self._samples = [SparseOperand(SlabEntries(slab)) for slab in largest]
        self.dtype, self.device = slabs[0].dtype, slabs[0].device
        self.budget = Budget(self.device)
        self.nnz, self.noise = sum(slab.count for slab in slabs), self._samples[0].noise

    def _parts(self) -> Iterator[tuple[int, Part]]:
        for slab in self._slabs:
            part = self._part_at(self._operand_of(slab), slab.first)
            if self._filling is not None:
                filled = part.missing.filled(*part.model(*self._filling))
                assert isinstance(filled, SparseOperand)
                part = self._part_at(filled, slab.first)
            yield slab.first, part
            del part  # before the next is made

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self._mttkrp(factors, mode, ones=False) for mode in schedule)

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self._mttkrp(factors, mode, ones=True) for mode in schedule)

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self.ttm_chain(without(matrices, mode)) for mode in schedule)

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        whole = copy(self)
        whole._incomplete, whole._filling = False, (core, [*factors])
        return whole
