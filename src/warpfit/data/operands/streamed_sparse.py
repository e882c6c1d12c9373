"""A sparse tensor whose entries do not fit on its device, and pass through it in slabs."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.entries import Entries
from warpfit.data.operands.partitioned import Part, SlabbedOperand
from warpfit.data.operands.protocols import Held, TtmOperand
from warpfit.data.operands.shelf import Shelf, Shelved
from warpfit.data.operands.sparse import SparseOperand
from warpfit.ops.csr import expand_pointers
from warpfit.ops.multilinear import Matrices, without
from warpfit.runtime.memory import Budget

_SHORT = 2**15


@dataclass
class SparseSlab:
    """The entries of the slices from `first` on, which count from 0 here."""

    first: int
    shape: tuple[int, ...]
    count: int
    index_type: torch.dtype
    dtype: torch.dtype
    device: torch.device
    shelf: Shelf
    holes: Shelved  # the indices of its missing cells
    orders: dict[int, Shelved] = field(default_factory=dict)  # by the mode that they are sorted by
    nbytes: int = 0  # of an order

    def store(self, mode: int, indices: Tensor, values: Tensor) -> None:
        """In as few bytes as is quick: short indices, and pointers for those that are sorted."""
        pairs = zip(indices, self.shape, strict=True)
        packed = [places.short() if size <= _SHORT else places for places, size in pairs]
        if 2 * (pointers := self.shape[mode] + 1) < self.count:
            slices = torch.arange(pointers, dtype=self.index_type, device=self.device)
            packed[mode] = torch.searchsorted(indices[mode], slices).to(self.index_type)
        self.orders[mode] = self.shelf.put(*packed, values)
        self.nbytes = sum(array.nbytes for array in (*packed, values))

    def load(self, mode: int) -> tuple[Tensor, Tensor]:
        *packed, values = self.orders[mode]()
        if len(packed[mode]) < self.count:
            packed[mode] = expand_pointers(packed[mode], self.count)
        indices = values.new_empty(len(packed), self.count, dtype=self.index_type)
        for row, places in zip(indices, packed, strict=True):
            row.copy_(places)
        return indices, values


class SlabEntries(Entries):
    """For one pass. A product brings only its own order to the device, and each is sorted once."""

    def __init__(self, slab: SparseSlab) -> None:
        self.shape, self.count = slab.shape, slab.count
        self.dtype, self.device = slab.dtype, slab.device
        self._slab, self._orders, self._matrices = slab, {}, {}

    def _sorted(self, mode: int) -> tuple[Tensor, Tensor]:
        if mode in self._slab.orders:
            return self._slab.load(mode)
        self._slab.store(mode, *(order := super()._sorted(mode)))
        return order


class StreamedSparseOperand(SlabbedOperand):
    """`operand_of` makes a slab's operand, which is incomplete for all slabs or for none."""

    def __init__(
        self,
        slabs: list[SparseSlab],
        shape: tuple[int, ...],
        cut: int,
        operand_of: Callable[[SparseSlab], Held],
    ) -> None:
        first = operand_of(slabs[0])
        super().__init__(cut, [*range(len(shape))], first.precision, first.missing is not None)
        self.slabs, self._operand_of, self.shape = slabs, operand_of, shape
        self._filling: tuple[Tensor, Matrices] | None = None  # a model for the missing cells
        self.dtype, self.device, self.noise = first.dtype, first.device, first.noise
        self.budget, self.nnz = Budget(self.device), sum(slab.count for slab in slabs)
        self.slab_sizes = [slab.shape[cut] for slab in slabs]
        self.pass_bytes = sum(slab.nbytes for slab in slabs)
        largest = max(slabs, key=lambda s: s.count), max(slabs, key=lambda s: s.shape[cut])
        if isinstance(first, DenseOperand):
            blank = torch.empty((), dtype=self.dtype, device=self.device).expand(largest[1].shape)
            self._samples = [DenseOperand(blank, self.modes, self.precision)]
        else:
            self._samples = [SparseOperand(SlabEntries(slab)) for slab in largest]
            self.pass_bytes *= len(shape)  # an order for each mode

    def _part(self, slab: SparseSlab) -> tuple[int, Part]:
        part = self._part_at(self._operand_of(slab), slab.first)
        if self._filling is not None:
            filled = part.missing.filled(*part.model(*self._filling))
            assert isinstance(filled, SparseOperand)
            part = self._part_at(filled, slab.first)
        return slab.first, part

    def parts(self) -> Iterator[tuple[int, Part]]:
        return map(self._part, self.slabs)

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self._mttkrp(factors, mode, ones=False) for mode in schedule)

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self._mttkrp(factors, mode, ones=True) for mode in schedule)

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self.ttm_chain(without(matrices, mode)) for mode in schedule)

    def with_slabs(self, change: Callable[[Held, int, int], Held]) -> "StreamedSparseOperand":
        """`change` gets each slab's operand, with its first slice and its size."""

        def operand_of(slab: SparseSlab) -> Held:
            return change(self._operand_of(slab), slab.first, slab.shape[self.cut])

        return StreamedSparseOperand(self.slabs, self.shape, self.cut, operand_of)

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        whole = copy(self)
        whole._incomplete, whole._filling = False, (core, [*factors])
        return whole
