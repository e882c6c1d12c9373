"""The products of scatter.cu: within a mask, for a few heavy rows, of blocks, and gradients."""

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.kernels import scatter_for
from warpfit.ops.spgemm.selection import check_all
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_FAULT_BYTES = 16


def _arguments(x: Csr) -> tuple[int, ...]:
    pointers, columns, values, shape = x
    return pointers.data_ptr(), columns.data_ptr(), *shape, columns.numel(), values.data_ptr()


def _scatter(
    target: str, a: Csr, b: Csr, c: Csr, spec: DeviceSpec, places: int = 0, copies: int = 1
) -> tuple[Tensor, Tensor]:
    """With `places`, it gives the faults of the patterns, and which places of c were reached."""
    block = (*a.values.shape[1:], *b.values.shape[2:]) or (1, 1, 1)
    check, scatter = scatter_for(target, a.values.dtype, a.pointers.dtype, block, spec)
    flags = torch.zeros(_FAULT_BYTES + places, dtype=torch.bool, device=a.values.device)
    groups, splits = config.scattering_blocks(a.columns.numel(), spec)
    launches = [(scatter, groups * splits)]
    if places:
        size = max(max(x.shape[0], x.columns.numel()) for x in (a, b, c))
        launches.insert(0, (check, config.scanning_blocks(size, spec)))
    matrices, start = [n for x in (a, b, c) for n in _arguments(x)], flags.data_ptr()
    rtc.launch_in_turn(
        launches, flags.get_device(), *matrices, start, start + _FAULT_BYTES, splits, copies
    )
    return flags[:_FAULT_BYTES], flags[_FAULT_BYTES:]


def masked(a: Csr, b: Csr, mask: Csr, spec: DeviceSpec) -> Csr:
    c = mask._replace(values=a.values.new_zeros(mask.columns.numel()))
    faults, reached = _scatter("C", a, b, c, spec, c.columns.numel())
    if faults.cpu().numpy().any():
        check_all(a, b, mask)
        return masked(a, csr.ordered(b), csr.ordered(mask), spec)
    return csr.where(c, reached)


def dense(a: Csr, b: Csr, budget: int | None, spec: DeviceSpec) -> Csr:
    """Through a dense result, so for few rows."""
    (rows, width), index = (a.shape[0], b.shape[1]), a.pointers.dtype
    copies = config.dense_copies(rows * width, a.values.itemsize, budget)
    sums = a.values.new_zeros(copies, rows * width)
    c = Csr(a.pointers, a.columns[:0], sums, (rows, width))
    faults, reached = _scatter("DENSE", a, b, c, spec, rows * width, copies)
    cells = reached.nonzero()[:, 0]
    if faults.cpu().numpy().any():
        check_all(a, b)
    starts = torch.arange(0, (rows + 1) * width, width, device=cells.device)
    values = (sums.sum(0) if copies > 1 else sums[0])[cells]
    return Csr(
        torch.searchsorted(cells, starts), cells.remainder_(width), values, c.shape
    ).indexed_by(index)


def add_blocks(a: Csr, b: Csr, c: Csr, spec: DeviceSpec) -> None:
    """`c` has the pattern of the product's blocks, and its values lie as in CSR."""
    _scatter("BLOCKS", a, b, c, spec)


def derivative(a: Csr, b: Csr, c: Csr, by: str, spec: DeviceSpec) -> Tensor:
    factors = {"a": a, "b": b}
    factors[by] = factors[by]._replace(values=torch.zeros_like(factors[by].values))
    _scatter(by.upper(), factors["a"], factors["b"], c, spec)
    return factors[by].values
