"""The steps of a product on a GPU: check, count, allocate, compute."""

from collections.abc import Iterator

import torch

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config, workspace
from warpfit.ops.spgemm.kernels import kernels_for
from warpfit.ops.spgemm.result import allocate
from warpfit.ops.spgemm.workspace import Workspace
from warpfit.runtime import memory
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_LEAST_ROWS = 1024
_SMALL_WORKSPACE = 32 << 20


def _blocks(rows: int, budget: int | None) -> Iterator[range]:
    size = rows if budget is None else workspace.rows_within(budget)
    return (range(first, min(first + size, rows)) for first in range(0, rows, size))


def multiply(a: Csr, b: Csr, budget: int | None, spec: DeviceSpec) -> Csr:
    rows, index, dtype = a.shape[0], a.pointers.dtype, a.values.dtype
    if budget is not None:
        least = workspace.bytes_for(min(rows, _LEAST_ROWS))
        memory.require(least, a.values.device, "Free some", budget)
    kernels = kernels_for(dtype, index, index, spec)
    pointers, entries = a.pointers.new_empty(rows + 1), 0
    for block in _blocks(rows, budget):
        work = None  # free the last block's memory first
        work = Workspace(a, b, pointers, block, kernels)
        if (outputs := work.count(block.start == 0, entries)) is None:
            work = None
            csr.check(a, "a")
            csr.check(b, "b")
            return multiply(a, csr.ordered(b), budget, spec)
        entries += outputs

    # The workspace stays well under the result, even where rows are very short.
    ample = max(entries * (dtype.itemsize + index.itemsize) // 3, _SMALL_WORKSPACE)
    out_index = csr.index_type(entries, index)
    if work and len(block) == rows and out_index == index and workspace.bytes_for(rows) <= ample:
        c = allocate(pointers, entries, a, b)
        work.compute(a, b, c)
        return c

    del work
    if out_index != index:  # the sums have wrapped around, but their differences are right
        pointers = pointers.diff(prepend=pointers[:1]).long().cumsum_(0)
        kernels = kernels_for(dtype, index, out_index, spec)
    c = allocate(pointers, entries, a, b)
    for block in _blocks(rows, min(budget or ample, ample)):
        Workspace(a, b, pointers, block, kernels).recount().compute(a, b, c)
    return c


class NumericPass:
    """Computes new values for the product `c` of the ordered patterns of `a` and `b`."""

    def __init__(self, a: Csr, b: Csr, c: Csr, spec: DeviceSpec) -> None:
        self._a, self._b, self._c, self._spec = a, b, c, spec
        self._binned: dict[torch.dtype, tuple[Workspace, rtc.Entry]] = {}

    def __reduce__(self) -> tuple[type, tuple[Csr, Csr, Csr, DeviceSpec]]:
        """A copy bins its rows again, since a workspace holds addresses."""
        return NumericPass, (self._a, self._b, self._c, self._spec)

    def _bin(self, dtype: torch.dtype) -> tuple[Workspace, rtc.Entry]:
        a, b, c = self._a, self._b, self._c
        kernels = kernels_for(dtype, a.columns.dtype, c.columns.dtype, self._spec)
        return Workspace(a, b, c.pointers, range(a.shape[0]), kernels).recount(), kernels.compare

    def __call__(self, a: Csr, b: Csr) -> Csr | None:
        """None if the patterns are not those of the plan. Only the plan's are ever followed."""
        if a.values.dtype not in self._binned:  # the bins depend on the size of a value
            self._binned[a.values.dtype] = self._bin(a.values.dtype)
        work, compare = self._binned[a.values.dtype]
        c = allocate(self._c.pointers, self._c.columns.numel(), a, b)
        work.compute(a, b, c, self._c.columns.data_ptr())

        differs = torch.zeros((), dtype=torch.int32, device=a.values.device)
        # A set, since a square has one pattern to compare.
        for pair in {_addresses(a, self._a), _addresses(b, self._b)}:
            launch = [(compare, config.scanning_blocks(max(pair[4:]), self._spec))]
            rtc.launch_in_turn(launch, differs.get_device(), *pair, differs.data_ptr())
        c = Csr(c.pointers.clone(), *c[1:])
        return None if differs.item() else c


def _addresses(x: Csr, y: Csr) -> tuple[int, ...]:
    """The arguments that compare two patterns."""
    arrays = (x.pointers, x.columns, y.pointers, y.columns)
    return (*[array.data_ptr() for array in arrays], x.shape[0], x.columns.numel())


Repeater = NumericPass  # the name that released pickles of SpGEMMPlan hold
