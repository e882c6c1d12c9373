"""Many small matrix products: c ← alpha · a @ b + beta · c, with any strides."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_on
from warpfit.ops.layout import Layout, merge_batch_axes
from warpfit.ops.small_gemm import config, reference

Product = Callable[[Tensor, Tensor, Tensor, complex, complex], None]


def prepare(a: Layout, b: Layout, c: Layout, dtype: torch.dtype, device: torch.device) -> Product:
    """A function `(a, b, c, alpha, beta)`. Its tensors only say where each layout begins.

    It does not read c if beta is 0, nor a and b if alpha is 0.
    """

    def by_reference(x: Tensor, y: Tensor, z: Tensor, alpha: complex, beta: complex) -> None:
        reference.gemm(a.view(x), b.view(y), c.view(z), alpha, beta)

    if 0 in (*c.shape, a.shape[-1]) or c.conjugated:
        return by_reference
    left, right, out = merge_batch_axes([a, b, c])
    merged = left, right, out
    spec = spec_on("small_gemm", device, dtype)
    if spec is not None and config.suits_kernel(*merged, dtype, spec):
        from warpfit.ops.small_gemm import gpu

        @cache
        def launch_for(address_bits: int, accumulate: bool) -> Callable[..., None]:
            plan = config.plan(*merged, dtype, address_bits, spec)
            return gpu.prepare(plan, dtype, accumulate, device)

        def by_kernel(x: Tensor, y: Tensor, z: Tensor, alpha: complex, beta: complex) -> None:
            if alpha == 0:
                return by_reference(x, y, z, alpha, beta)
            p, q, r = x.data_ptr(), y.data_ptr(), z.data_ptr()
            return launch_for((p | q | r) & 15, beta != 0)(p, q, r, alpha, beta)

        return by_kernel
    if runs_loops(device) and config.suits_loop(*merged, dtype):
        from warpfit.ops.small_gemm import cpu

        def by_loop(x: Tensor, y: Tensor, z: Tensor, alpha: complex, beta: complex) -> None:
            if alpha == 0:
                return by_reference(x, y, z, alpha, beta)
            return cpu.gemm(merged, (x, y, z), alpha, beta)

        return by_loop
    return by_reference
