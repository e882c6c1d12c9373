"""The steps of a product on a GPU: check, count, allocate, compute."""

from collections.abc import Iterable

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.gpu import scatter, workspace
from warpfit.ops.spgemm.gpu.workspace import Workspace
from warpfit.ops.spgemm.kernels import kernels_for
from warpfit.ops.spgemm.result import allocate
from warpfit.ops.spgemm.selection import check_all
from warpfit.runtime import memory
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_LEAST_ROWS = 128
_SMALL_WORKSPACE = 32 << 20


def _blocks(rows: int, budget: int | None) -> Iterable[range]:
    if budget is None:
        return [range(rows)]
    size = workspace.rows_within(budget)
    return (range(first, min(first + size, rows)) for first in range(0, rows, size))


def _most_set_aside(a: Csr, b: Csr, budget: int | None, spec: DeviceSpec) -> int:
    if budget is not None:  # the rows are copied out of a, and the pointers mended
        budget -= 3 * workspace.bytes_for(a.shape[0]) + 40 * a.columns.numel()
    return config.most_dense_rows(b.shape[1], a.values.itemsize, budget, spec)


def _heavy_rows(a: Csr, b: Csr, rows: Tensor, pointers: Tensor, spec: DeviceSpec) -> Csr:
    """Their product, for which it makes room in `pointers`."""
    entries, own = csr.entries_in_rows(a.pointers, rows)
    heavy = Csr(own, a.columns[entries], a.values[entries], (len(rows), a.shape[1]))
    c, lengths = scatter.dense(heavy, b, 0, spec), torch.zeros_like(pointers)
    lengths[rows + 1] = c.pointers.diff()
    pointers += lengths.cumsum_(0)
    return c


def multiply(a: Csr, b: Csr, budget: int | None, spec: DeviceSpec) -> Csr:
    if config.has_few_heavy_rows(a, b, budget, spec):
        return scatter.dense(a, b, budget, spec)
    rows, index, dtype = a.shape[0], a.pointers.dtype, a.values.dtype
    if budget is not None:
        least = workspace.bytes_for(min(rows, _LEAST_ROWS))
        memory.require(least, a.values.device, "Free some", budget)
    kernels, aside = kernels_for(dtype, index, index, spec), _most_set_aside(a, b, budget, spec)
    pointers, entries = a.pointers.new_empty(rows + 1), 0
    for block in _blocks(rows, budget):
        work = None  # free the last block's memory first
        work = Workspace(a, b, pointers, block, kernels, aside)
        if (outputs := work.count(block.start == 0, entries)) is None:
            work = None
            check_all(a, b)
            return multiply(a, csr.ordered(b), budget, spec)
        entries += outputs
    assert work
    heavy = None
    if work.has_set_aside:  # then the budget is ample, and the block has all rows
        heavy = _heavy_rows(a, b, heavy_rows := work.heavy_rows(), pointers, spec)
        entries += len(heavy.columns)

    # The workspace stays well under the result, even where rows are very short.
    ample = max(entries * (dtype.itemsize + index.itemsize) // 3, _SMALL_WORKSPACE)
    out_index = csr.index_type(entries, index)
    if len(block) == rows and out_index == index and workspace.bytes_for(rows) <= ample:
        c = allocate(pointers, entries, a, b)
        work.compute(a, b, c)
    else:
        del work
        if out_index != index:  # the sums have wrapped around, but their differences are right
            pointers = pointers.diff(prepend=pointers[:1]).long().cumsum_(0)
            kernels = kernels_for(dtype, index, out_index, spec)
        c, aside = allocate(pointers, entries, a, b), 0 if heavy is None else aside
        for block in _blocks(rows, min(budget or ample, ample)):
            Workspace(a, b, pointers, block, kernels, aside).recount().compute(a, b, c)
    if heavy is not None:
        places = csr.entries_in_rows(pointers, heavy_rows)[0]
        c.columns[places], c.values[places] = heavy.columns.to(out_index), heavy.values
    return c


def lies_in_few_rows(a: Csr, b: Csr, c: Csr, spec: DeviceSpec) -> bool:
    """Whether the product `c` takes dense rows, which have no symbolic pass for a plan to spare."""
    if config.has_few_heavy_rows(a, b, None, spec):
        return True
    kernels = kernels_for(a.values.dtype, a.columns.dtype, c.columns.dtype, spec)
    work = Workspace(
        a, b, c.pointers, range(a.shape[0]), kernels, _most_set_aside(a, b, None, spec)
    )
    return work.recount().has_set_aside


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
        work = Workspace(a, b, c.pointers, range(a.shape[0]), kernels)
        return work.recount(check=True), kernels.compare

    def __call__(self, a: Csr, b: Csr) -> Csr | None:
        """None if the patterns are not those of the plan. Only the plan's are ever followed."""
        if a.values.dtype not in self._binned:  # the bins depend on the size of a value
            self._binned[a.values.dtype] = self._bin(a.values.dtype)
        work, compare = self._binned[a.values.dtype]
        c = allocate(self._c.pointers, self._c.columns.numel(), a, b)
        work.compute(a, b, c, self._c.columns)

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
