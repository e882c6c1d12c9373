"""The products of scatter.cu: within a mask, for a few heavy rows, of blocks, and gradients."""

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.gpu.compaction import Flags
from warpfit.ops.spgemm.kernels import scatter_for
from warpfit.ops.spgemm.selection import check_all
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec


def _arguments(x: Csr) -> tuple[int, ...]:
    pointers, columns, values, shape = x
    return pointers.data_ptr(), columns.data_ptr(), *shape, columns.numel(), values.data_ptr()


def _scatter(
    target: str,
    a: Csr,
    b: Csr,
    c: Csr,
    spec: DeviceSpec,
    places: int = 0,
    copies: int = 1,
    cell_columns: int = 0,
) -> Flags:
    """With `places`, it checks the patterns, and flags the places of c that it reaches."""
    block = (*a.values.shape[1:], *b.values.shape[2:]) or (1, 1, 1)
    first, scatter = scatter_for(target, a.values.dtype, a.pointers.dtype, block, spec)
    flags = Flags(places, a.values.device)
    groups, splits = config.scattering_blocks(a.columns.numel(), spec)
    launches = [(scatter, groups * splits)]
    if places or cell_columns:
        size = max(max(x.shape[0], x.columns.numel()) for x in (a, b, c))
        launches.insert(0, (first, config.scanning_blocks(size * block[2], spec)))
    matrices = [n for x in (a, b, c) for n in _arguments(x)]
    others = (flags.faults, flags.reached, splits, copies, cell_columns)
    rtc.launch_in_turn(launches, a.values.get_device(), *matrices, *others)
    return flags


def masked(a: Csr, b: Csr, mask: Csr, spec: DeviceSpec) -> Csr:
    sums = a.values.new_zeros(places := mask.columns.numel())
    flags = _scatter("C", a, b, Csr(mask.pointers, mask.columns, sums, mask.shape), spec, places)
    if c := flags.compact(sums, mask, a, b, spec):
        return c
    check_all(a, b, mask)
    return masked(a, csr.ordered(b), csr.ordered(mask), spec)


def dense(a: Csr, b: Csr, budget: int | None, spec: DeviceSpec) -> Csr:
    """Through a dense result, so for few rows."""
    cells = a.shape[0] * b.shape[1]
    copies = config.dense_copies(cells, a.values.itemsize, budget)
    sums = a.values.new_zeros(copies, cells)
    target = Csr(a.pointers, a.columns, sums, (a.shape[0], b.shape[1]))
    flags = _scatter("DENSE", a, b, target, spec, cells, copies)
    if not (c := flags.compact(sums.sum(0) if copies > 1 else sums, None, a, b, spec)):
        check_all(a, b)
    assert c
    return c


def add_blocks(a: Csr, b: Csr, pattern: Csr, c: Csr, spec: DeviceSpec) -> None:
    """Write the columns and values of `c`, whose blocks have the `pattern`."""
    a, b, pattern = (x.indexed_by(c.columns.dtype) for x in (a, b, pattern))
    sums = pattern._replace(values=c.values)
    _scatter("BLOCKS", a, b, sums, spec, cell_columns=c.columns.data_ptr())


def derivative(a: Csr, b: Csr, c: Csr, by: str, spec: DeviceSpec) -> Tensor:
    factors = {"a": a, "b": b}
    factors[by] = factors[by]._replace(values=torch.zeros_like(factors[by].values))
    _scatter(by.upper(), factors["a"], factors["b"], c, spec)
    return factors[by].values
