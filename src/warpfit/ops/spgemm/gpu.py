"""The steps of a product on a card: check, count, allocate, compute. The host waits once."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import kernels
from warpfit.ops.spgemm.config import MOST_BINS, Refinements
from warpfit.ops.spgemm.result import allocate
from warpfit.runtime import memory
from warpfit.runtime.device import Card

# The header, in 8-byte words: two faults, then `Bins` of rows.cuh for each pass.
_BINS = 3 * MOST_BINS + 1
_NUMERIC, _SYMBOLIC, _HEADER = 2, 2 + _BINS, 2 + 2 * _BINS
_BYTES_A_ROW = 16  # `Row`, and a place in the order
_FIXED_BYTES = 32 << 10  # the header, PyTorch's prefix sum and its rounding
_LEAST_ROWS = 1024
_SMALL_WORKSPACE = 32 << 20


class _Block:
    """Some rows of a product, and their workspace."""

    def __init__(self, a: Csr, b: Csr, pointers: Tensor, rows: range) -> None:
        self.rows, device = len(rows), pointers.device
        self.mean_length = a.columns.numel() / a.shape[0]
        self.width = b.shape[1]
        self.workspace = torch.zeros(_HEADER + 2 * self.rows, dtype=torch.int64, device=device)
        self.faults = self.workspace.data_ptr()
        self.order = self.faults + 8 * _HEADER
        self.records = self.order + 4 * self.rows
        a_pointers = a.pointers.data_ptr() + rows.start * a.pointers.itemsize
        self.patterns = (a_pointers, a.columns.data_ptr(), *kernels.addresses(b))
        self.pointers = pointers.data_ptr() + rows.start * pointers.itemsize
        self.lengths = self.pointers + pointers.itemsize
        self.sizes: Sequence[int] = ()

    def measure(self, step: kernels.Pass) -> None:
        step.measure(
            self.rows, self.mean_length, self.width, *self.patterns, self.lengths, self.records, self.faults
        )

    def _sort(self, step: kernels.Pass, place: int) -> tuple[int, ...]:
        bins = self.faults + 8 * place
        step.sort_into_bins(
            self.rows, self.order, self.patterns[0], self.pointers, self.records, bins, self.faults
        )
        return (*self.patterns, self.pointers, self.records, self.order, bins)

    def count(self, symbolic: kernels.Pass) -> None:
        """Leave each row's length after its pointer."""
        symbolic.count(self.rows, *self._sort(symbolic, _SYMBOLIC))

    def schedule(self, numeric: kernels.Pass) -> int | None:
        """Bin the rows by their pointers. Returns their outputs, or None after a failed check."""
        self.numeric, self.arguments = numeric, self._sort(numeric, _NUMERIC)
        header = self.workspace[: _NUMERIC + 1 + MOST_BINS].tolist()
        self.sizes = header[_NUMERIC + 1 :]
        return None if header[0] or header[1] else header[_NUMERIC]

    def compute(self, a_values: Tensor, b_values: Tensor, known: int, c: Csr) -> None:
        values = (a_values.data_ptr(), b_values.data_ptr())
        outputs = (c.columns.data_ptr(), c.values.data_ptr())
        self.numeric.compute(self.sizes, *self.arguments, *values, known, *outputs)


def _ranges(rows: int, budget: int | None) -> Iterator[range]:
    size = rows if budget is None else (budget - _FIXED_BYTES) // _BYTES_A_ROW
    return (range(first, min(first + size, rows)) for first in range(0, rows, size))


def _scheduled(a: Csr, b: Csr, pointers: Tensor, rows: range, numeric: kernels.Pass) -> _Block:
    block = _Block(a, b, pointers, rows)
    block.measure(numeric)
    block.schedule(numeric)
    return block


def multiply(a: Csr, b: Csr, budget: int | None, card: Card, refinements: Refinements) -> Csr:
    rows, index, dtype, device = a.shape[0], a.pointers.dtype, a.values.dtype, a.values.device
    if budget is not None:
        least = _FIXED_BYTES + _BYTES_A_ROW * min(rows, _LEAST_ROWS)
        memory.require(least, device, "", budget)
    setting = (refinements, card, device.index)
    symbolic = kernels.pass_for(None, index, index, *setting)
    numeric = kernels.pass_for(dtype, index, index, *setting)

    pointers = torch.zeros(rows + 1, dtype=index, device=device)
    entries = 0
    for some in _ranges(rows, budget):
        block = _Block(a, b, pointers, some)
        if some.start == 0:
            kernels.checks(index, card, device.index).check(a, b, block.faults)
        block.measure(symbolic)
        block.count(symbolic)
        (pointers if len(some) == rows else pointers[some.start : some.stop + 1]).cumsum_(0)
        outputs = block.schedule(numeric)
        if outputs is None:
            csr.check(a, "a")
            csr.check(b, "b")
            return multiply(a, csr.ordered(b), budget, card, refinements)
        entries += outputs
        if len(some) < rows:
            del block

    # The workspace stays well under the result, even where rows are very short.
    ample = max(entries * (dtype.itemsize + index.itemsize) // 3, _SMALL_WORKSPACE)
    if len(some) == rows and entries < 2**31 and rows * _BYTES_A_ROW <= ample:
        c = allocate(pointers, entries, a, b)
        block.compute(a.values, b.values, 0, c)
        return c

    block = None  # type: ignore[assignment]
    if entries >= 2**31 and index == torch.int32:
        # The sums have wrapped around, but their differences are right.
        pointers = pointers.diff(prepend=pointers[:1]).cumsum(0, dtype=torch.int64)
        numeric = kernels.pass_for(dtype, index, torch.int64, *setting)
    c = allocate(pointers, entries, a, b)
    for some in _ranges(rows, min(budget or ample, ample)):
        _scheduled(a, b, pointers, some, numeric).compute(a.values, b.values, 0, c)
    return c


class Repeater:
    """Computes new values for the product `c` of the ordered patterns of `a` and `b`."""

    def __init__(self, a: Csr, b: Csr, c: Csr, card: Card) -> None:
        self._a, self._b, self._c, self._card = a, b, c, card
        self._blocks: dict[torch.dtype, _Block] = {}

    def __call__(self, a: Csr, b: Csr) -> Csr | None:
        """None if the patterns are not those of the plan. Only the plan's are ever followed."""
        own_a, own_b, own_c = self._a, self._b, self._c
        index, dtype, device = own_a.pointers.dtype, a.values.dtype, a.values.device
        if dtype not in self._blocks:  # the bins depend on the size of a value
            types = (dtype, index, own_c.pointers.dtype)
            numeric = kernels.pass_for(*types, Refinements(), self._card, device.index)
            rows = range(a.shape[0])
            self._blocks[dtype] = _scheduled(own_a, own_b, own_c.pointers, rows, numeric)
        c = allocate(own_c.pointers, own_c.columns.numel(), a, b)
        self._blocks[dtype].compute(a.values, b.values, own_c.columns.data_ptr(), c)
        differs = torch.zeros((), dtype=torch.int64, device=device)
        checks = kernels.checks(index, self._card, device.index)
        checks.compare(a, own_a, differs.data_ptr())
        if own_a is not own_b or kernels.addresses(a) != kernels.addresses(b):
            checks.compare(b, own_b, differs.data_ptr())
        c = c._replace(pointers=c.pointers.clone())
        return None if differs.item() else c
