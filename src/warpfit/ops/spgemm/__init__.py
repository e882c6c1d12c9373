"""Sparse × sparse products. Unlike other ops these check their patterns, which a kernel can do
without a wait."""

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.dispatch import runs_loops, spec_on
from warpfit.ops.spgemm import reference
from warpfit.ops.spgemm.selection import KEEP_ALL, Selection, check_all
from warpfit.runtime.device import DeviceSpec

_ALWAYS_NARROW = 1 << 22


def is_wide(b: Csr) -> bool:
    """Whether most columns are empty, so that accumulators should leave them out."""
    return b.shape[1] > max(_ALWAYS_NARROW, min(4 * b.columns.numel(), 2**31 - 1))


def is_empty(a: Csr, b: Csr) -> bool:
    return 0 in (a.columns.numel(), b.columns.numel(), *a.shape)


def spec_for(x: Csr) -> DeviceSpec | None:
    return spec_on("spgemm", x.values.device, x.values.dtype)


def _used_columns(b: Csr) -> Tensor:
    used: Tensor = b.columns.unique()
    if len(used) >= 2**31:
        raise ValueError("b must have entries in fewer than 2**31 columns")
    return used


def multiply(a: Csr, b: Csr, budget: int | None = None, selection: Selection = KEEP_ALL) -> Csr:
    """The ordered product of matrices of one index type and value type, in any order."""
    shape, mask = (a.shape[0], b.shape[1]), selection.mask
    if is_empty(a, b) or (mask is not None and not len(mask.columns)):
        check_all(a, b, mask)
        return csr.empty(shape, a)
    if is_wide(b):
        check_all(a, b, mask)
        used = _used_columns(b)
        if mask is not None:
            selection = selection._replace(mask=csr.take_columns(mask, used))
        c = multiply(a, csr.take_columns(b, used), budget, selection)
        for piece in c.columns.split(1 << 20):
            piece.copy_(used[piece])
        return c._replace(shape=shape)
    if (spec := spec_for(a)) is not None:
        from warpfit.ops.spgemm import gpu

        if selection.keeps_all:
            return gpu.multiply(a, b, budget, spec)
        return gpu.select(a, b, selection, budget, spec)
    if runs_loops(a.values.device):
        from warpfit.ops.spgemm import cpu

        if selection.keeps_all:
            return cpu.multiply(a, b, budget)
        return cpu.select(a, b, selection, budget)
    check_all(a, b, mask)
    return reference.multiply(a, b, budget, selection)


def derivative(a: Csr, b: Csr, c: Csr, by: str, budget: int | None) -> Tensor:
    """Of the sum of a[i, k] · b[k, j] · c[i, j], by each entry of factor "a" or "b".

    The three are checked and ordered, and `c` has no place that the product lacks.
    """
    if not len(c.columns):
        return torch.zeros_like(a.values if by == "a" else b.values)
    if (spec := spec_for(a)) is not None:
        from warpfit.ops.spgemm.gpu import scatter

        return scatter.derivative(a, b, c, by, spec)
    if runs_loops(a.values.device):
        from warpfit.ops.spgemm import cpu

        if is_wide(b):
            used = _used_columns(b)
            b, c = csr.take_columns(b, used), csr.take_columns(c, used)
        return cpu.derivative(a, b, c, by, budget)
    return reference.derivative(a, b, c, by, budget)
