"""Sparse × sparse products. Unlike other ops these check their patterns, which a kernel can do
without a wait."""

import torch

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.dispatch import runs_loops, spec_on
from warpfit.ops.spgemm import reference

_ALWAYS_NARROW = 1 << 22


def is_wide(b: Csr) -> bool:
    """Whether most columns are empty, so that accumulators should leave them out."""
    return b.shape[1] > max(_ALWAYS_NARROW, min(4 * b.columns.numel(), 2**31 - 1))


def is_empty(a: Csr, b: Csr) -> bool:
    return 0 in (a.columns.numel(), b.columns.numel(), *a.shape)


def _check(a: Csr, b: Csr) -> None:
    csr.check(a, "a")
    csr.check(b, "b")


def multiply(a: Csr, b: Csr, budget: int | None = None) -> Csr:
    """The ordered product of matrices of one index type and value type, in any order."""
    shape, device = (a.shape[0], b.shape[1]), a.values.device
    if is_empty(a, b):
        _check(a, b)
        return Csr(torch.zeros_like(a.pointers), a.columns[:0].clone(), a.values[:0].clone(), shape)
    if is_wide(b):
        _check(a, b)
        used, numbers = b.columns.unique(return_inverse=True)
        if len(used) >= 2**31:
            raise ValueError("b must have entries in fewer than 2**31 columns")
        narrow = Csr(b.pointers, numbers.to(used.dtype), b.values, (b.shape[0], len(used)))
        c = multiply(a, narrow, budget)
        for piece in c.columns.split(1 << 20):
            piece.copy_(used[piece])
        return c._replace(shape=shape)
    if (spec := spec_on("spgemm", device, a.values.dtype)) is not None:
        from warpfit.ops.spgemm import gpu

        return gpu.multiply(a, b, budget, spec)
    if runs_loops(device):
        from warpfit.ops.spgemm import cpu

        return cpu.multiply(a, b, budget)
    _check(a, b)
    return reference.multiply(a, b, budget)
