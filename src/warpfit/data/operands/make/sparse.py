"""From a sparse tensor's entries to its operand: held on the device if they fit, else streamed."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.data.inputs.arrays import home_of, times_power_of_two, to_tensor
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.inputs.disk import DiskArray, Stored, in_memory
from warpfit.data.operands.centred import CentredOperand
from warpfit.data.operands.entries import Entries, coalesced
from warpfit.data.operands.make import tiles
from warpfit.data.operands.make.dense import Workspace
from warpfit.data.operands.make.slabs import dealt_into_slabs, mode_to_cut
from warpfit.data.operands.make.standard_entries import Piece, StandardEntries
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.make.values import USE_LESS, ValueChecks
from warpfit.data.operands.protocols import Held
from warpfit.data.operands.sharded import ShardedOperand
from warpfit.data.operands.shelf import Shelf
from warpfit.data.operands.sparse import SparseMaskedOperand, SparseOperand, StoredOperand
from warpfit.data.operands.stream import spare_memory
from warpfit.data.operands.streamed_sparse import SlabEntries, SparseSlab, StreamedSparseOperand
from warpfit.ops.csr import index_type
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import Budget
from warpfit.runtime.slabs import slabs as windows

_HOST = torch.device("cpu")
_SLABS_IN_ROOM, _TILES_IN_ROOM, _CELLS_AT_ONCE = 6, 2, 1 << 22
_AMPLE_ROWS = 1 << 14  # of dense cells, in a budget
_DENSE_COPIES = 3  # the cells, a centred copy, and the masks of folds
_SORTING = 24  # bytes for each entry
_LEAST_SLAB, _LARGEST_SLAB = 64, 1 << 26  # entries


def _entry_bytes(source: CheckedInput, index: torch.dtype, dtype: torch.dtype) -> int:
    """A sorted copy for each mode, twice that for counting missing cells, and room to sort."""
    order = len(source.shape)
    copies = order * (2 if source.stored_only else 1) + 1
    return copies * (order * index.itemsize + dtype.itemsize) + _SORTING


def in_smaller_form(source: CheckedInput, placement: Placement) -> CheckedInput:
    """Dense, if sparse data is so full that this takes less memory. It is then far quicker too."""
    if source.sparse is None or source.shards.mode is not None:
        return source
    dtype, device, _, max_memory = placement
    held = math.prod(source.values.shape) * _entry_bytes(source, torch.int32, dtype)
    dense = _DENSE_COPIES * math.prod(source.shape) * dtype.itemsize
    if dense > held or not Budget(device, max_memory).make_room(dense + held):
        return source
    places, values = source.sparse.place(source.name, dtype, device)
    entries = Entries(*coalesced(torch.stack(places), values), source.shape)
    cells = entries.write_to(values.new_full(source.shape, math.nan if source.stored_only else 0))
    return CheckedInput(cells, source.mask, source.name, signed=source.signed)


class _Range(NamedTuple):
    """Of the observed cells in some slices."""

    least: float
    most: float
    has_holes: bool


class SparseBuilder:
    """It works on this process's own entries."""

    def __init__(
        self, source: CheckedInput, placement: Placement, checks: ValueChecks, columns: int
    ) -> None:
        assert source.sparse is not None
        self.dtype, self.device, self._precision, self.max_memory = placement
        self._x, self._stored_only, self._holes = source.sparse, source.stored_only, None
        self.shards, self.checks, order = source.shards, checks, len(source.shape)
        self._count = math.prod(self._x.values.shape)
        if source.mask is not None:
            self._holes = _holes_of(source.mask)
            self._count += self._holes.shape[1]
        self._index = index_type(max(*self._x.shape, self._count))
        self._copy_bytes = order * self._index.itemsize + self.dtype.itemsize
        self._entry_bytes = _entry_bytes(source, self._index, self.dtype)
        self._budget = Budget(self.device, self.max_memory)
        if self._stored_only or self._holes is not None:
            columns = 0
        self._wants_tiles = tiles.are_quicker(self._x.shape, self._count, columns, self.device)

    def operand(self, standard: Standardisation | None, workspace: Workspace | None) -> Held:
        """Without `workspace` it is never streamed."""
        group, slabs, own, cut = self.shards.group, list[SparseSlab](), None, 0
        with group.sharing_errors():
            if workspace is None or self._fits_on_device():
                own = self._held(workspace)
            if own is None:
                slabs, cut, ranges = self._shelved()
            else:
                ranges = [own[2]]
        found = [each for process in group.all_gather(ranges) for each in process]
        least, most = min(r.least for r in found), max(r.most for r in found)
        exponent = self.checks.exponent(peak := max(-least, most))
        has_holes = any(r.has_holes for r in found)

        def pieces() -> Iterator[Piece]:
            if own is not None:
                yield Piece(*own[0].by(0), own[1])
            for slab in slabs:
                (indices, values), (holes,) = slab.load(0), slab.holes()
                yield Piece(
                    _moved(indices, cut, slab.first), values, _moved(holes, cut, slab.first)
                )

        cells = StandardEntries(pieces, self._x.shape, self.dtype, self.device, self._stored_only)
        if standard:
            standard.apply(cells, peak, self.shards)
            lows, highs = zip(*group.all_gather(cells.extremes()), strict=True)
            least, peak = min(lows), max(-min(lows), *highs)
            exponent = self.checks.exponent_once_standard(peak)

        sparse: SparseOperand | StreamedSparseOperand
        if own is None:
            for slab in slabs if exponent or standard else ():
                indices, values = slab.load(0)
                values = cells.changed(_moved(indices, cut, slab.first), values)
                slab.store(0, indices, _scaled(values, exponent))
            of_slab = partial(_of_slab, self._stored_only, has_holes)
            sparse = StreamedSparseOperand(slabs, self._x.shape, cut, of_slab)
        else:
            values = _scaled(cells.changed(*own[0].by(0)), exponent)
            entries = Entries(own[0].indices, values, self._x.shape)
            sparse = _operand(entries, self._stored_only, own[1] if has_holes else None)
        sparse.budget, peak = self._budget, math.ldexp(peak, -exponent)
        in_tiles = self._wants_tiles and not sparse.missing
        with group.sharing_errors():
            held: Held = tiles.as_tiles(sparse, self._precision, peak) if in_tiles else sparse
        if cells.offset:
            held = CentredOperand(held, cells.scaled_offset(exponent))
        operand = held if self.shards.mode is None else ShardedOperand(held, self.shards)
        operand.exponent, operand.extremes = exponent, (math.ldexp(least, -exponent), peak)
        return operand

    def _fits_on_device(self) -> bool:
        read = self._count * self._copy_bytes * isinstance(self._x.values, DiskArray)
        needed = self._count * self._entry_bytes
        if self._wants_tiles:
            needed = tiles.bytes_to_hold(self._x.shape, self.dtype, needed)
        return self._budget.make_room(needed) and (not read or read <= spare_memory(_HOST, None))

    def _pieces(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        for places, values in self._x.pieces(self.checks.name, self.dtype, self.device, size):
            yield torch.stack([place.to(self._index) for place in places]), values
        if self._holes is not None:  # NaN swallows whatever is stored there
            for holes in self._holes.split(size or max(self._count, 1), 1):
                placed = holes.to(self.device, self._index)
                yield placed, placed.new_full(placed.shape[1:], math.nan, dtype=self.dtype)

    def _held(self, workspace: Workspace | None) -> tuple[Entries, Tensor, _Range] | None:
        """None if they would leave no room for the solver, which slabs would."""
        allocated = self._count * self._entry_bytes
        budget = self._budget.after(allocated, USE_LESS)
        entries, holes, found = self._checked(*_joined([*self._pieces()]), self._x.shape, 0, 0)
        if workspace is not None:
            operand = _operand(entries, self._stored_only, holes if found.has_holes else None)
            if not budget.make_room(workspace(operand)) and self._count > self._slab_size():
                return None
        self._budget = budget
        return entries, holes, found

    def _has_nan(self) -> bool:
        """As far as a quick look can tell."""
        values = self._x.values
        return not isinstance(values, DiskArray) and math.isnan(values.max())

    def _slab_size(self) -> int:
        # Long tiles spare a GPU's host its time for each. That leaves a solver too little unless it
        # works a slab of samples at a time, or the budget is ample.
        spare, shape = spare_memory(self.device, self.max_memory), self._x.shape
        is_ample = spare >= _AMPLE_ROWS * min(shape) * self.dtype.itemsize
        is_long = self._wants_tiles and is_gpu(self.device) and is_ample and not mode_to_cut(shape)
        is_long = is_long and self.shards.mode is None and not self._has_nan()
        size = spare // (_TILES_IN_ROOM if is_long else _SLABS_IN_ROOM) // self._entry_bytes
        return min(max(size, _LEAST_SLAB), _LARGEST_SLAB)

    def _shelved(self) -> tuple[list[SparseSlab], int, list[_Range]]:
        size, shape, cut = self._slab_size(), self._x.shape, mode_to_cut(self._x.shape)
        self._budget.require(size * self._entry_bytes + 16 * shape[cut], USE_LESS)
        shelved = self._count * self._copy_bytes * (len(shape) + 1)
        on_disk = not is_gpu(self.device) or shelved > spare_memory(_HOST, None)
        shelf = Shelf(self.device, "disk" if on_disk else "pinned")
        unsorted = Shelf(self.device, "disk" if on_disk else "memory")
        # A tile takes the room in which its entries were sorted.
        least = self._wants_tiles * math.prod(shape) // shape[cut] * self.dtype.itemsize // _SORTING
        pieces = partial(self._pieces, size)
        dealt = dealt_into_slabs(pieces, cut, shape[cut], size, least, unsorted)
        largest = max(slab.weight for slab in dealt)
        self._budget = self._budget.after(largest * self._entry_bytes, USE_LESS)

        slabs, ranges = [], []
        while dealt:
            slices, _, parts = dealt.pop(0)
            own_shape = (*shape[:cut], len(slices), *shape[cut + 1 :])
            indices, values = _joined([part() for part in parts])
            entries, holes, found = self._checked(indices, values, own_shape, cut, slices.start)
            facts = (slices.start, own_shape, entries.count, self._index, self.dtype, self.device)
            slabs.append(SparseSlab(*facts, shelf, shelf.put(holes)))
            slabs[-1].store(0, *entries.by(0))
            ranges.append(found)
            del indices, values, entries
        if is_gpu(self.device):  # or the blocks that sorting has left would stay ours
            torch.cuda.empty_cache()
        return slabs, cut, ranges

    def _checked(
        self, indices: Tensor, values: Tensor, shape: tuple[int, ...], cut: int, first: int
    ) -> tuple[Entries, Tensor, _Range]:
        """The observed entries of the slices of `cut` from `first` on, and their holes."""

        def place_of(wrong: Tensor) -> list[int]:
            place = indices[:, wrong][:, 0].tolist()
            place[cut] += first
            place[self.shards.mode or 0] += self.shards.first
            return place

        indices, values = coalesced(indices, values)
        if values.isinf().any():
            raise self.checks.infinite_at(place_of(values.isinf()))
        hidden = values.isnan()
        if (holes := indices[:, hidden].contiguous()).shape[1]:
            indices, values = indices[:, ~hidden], values[~hidden]
        least, most = map(float, values.aminmax()) if len(values) else (math.inf, 0.0)
        if least < 0 and not self.checks.signed:
            raise self.checks.negative_at(place_of(values < 0), float(values[values < 0][0]))
        if len(values) + holes.shape[1] < math.prod(shape):
            least = min(least, 0)
        entries = Entries(indices.contiguous(), values, shape)
        return entries, holes, _Range(least, most, holes.shape[1] > 0)


def _holes_of(mask: Stored) -> Tensor:
    """The indices of its missing cells, on the host. It is never copied whole."""
    found = []
    for window in windows(mask.shape, _CELLS_AT_ONCE):
        part = in_memory(mask[window])
        places = (~to_tensor(part, torch.bool, home_of(part) or _HOST)).nonzero().cpu()
        found.append(places + places.new_tensor([run.start or 0 for run in window]))
    return torch.cat(found).T


def _joined(pieces: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    indices, values = zip(*pieces, strict=True)
    return (torch.cat(indices, 1), torch.cat(values)) if pieces[1:] else (indices[0], values[0])


def _moved(indices: Tensor, mode: int, first: int) -> Tensor:
    return indices + indices.new_tensor([[first * (m == mode)] for m in range(len(indices))])


def _scaled(values: Tensor, exponent: int) -> Tensor:
    return times_power_of_two(values.clone(), -exponent) if exponent else values


def _operand(entries: Entries, stored_only: bool, holes: Tensor | None) -> SparseOperand:
    if stored_only:
        return StoredOperand(entries)
    return SparseOperand(entries) if holes is None else SparseMaskedOperand(entries, holes)


def _of_slab(stored_only: bool, has_holes: bool, slab: SparseSlab) -> SparseOperand:
    return _operand(SlabEntries(slab), stored_only, slab.holes()[0] if has_holes else None)
