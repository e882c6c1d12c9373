"""Many small matrix products: c ← alpha · a @ b + beta · c, with any strides."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_on
from warpfit.ops.layout import Layout, merge_batch_axes
from warpfit.ops.small_gemm import config, reference
from warpfit.ops.small_gemm.reference import Scalar, is_zero

Product = Callable[[Tensor, Tensor, Tensor, Scalar, Scalar], None]


def _for_each_matrix(scalar: Scalar, c: Layout, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector in the type of the sums, in the order of c's merged batch."""
    batch, dtype = c.shape[:-2], torch.promote_types(dtype, torch.float32)
    if not isinstance(scalar, Tensor):
        scalar = torch.full((), scalar, dtype=dtype, device=device)
    slowest_first = sorted(range(len(batch)), key=lambda axis: -c.strides[axis])
    return scalar.to(dtype).resolve_conj().expand(batch).permute(slowest_first).reshape(-1)


def prepare(a: Layout, b: Layout, c: Layout, dtype: torch.dtype, device: torch.device) -> Product:
    """A function `(a, b, c, alpha, beta)`. Its tensors only say where each layout begins.

    alpha and beta are numbers, or tensors that broadcast to the batch. Where beta is 0, c has no
    effect, and neither have a and b where alpha is 0.
    """

    def by_reference(x: Tensor, y: Tensor, z: Tensor, alpha: Scalar, beta: Scalar) -> None:
        reference.gemm(a.view(x), b.view(y), c.view(z), alpha, beta)

    if 0 in (*c.shape, a.shape[-1]) or c.conjugated:
        return by_reference
    left, right, out = merge_batch_axes([a, b, c])
    merged, each = (left, right, out), partial(_for_each_matrix, c=c, dtype=dtype, device=device)
    spec = spec_on("small_gemm", device, dtype)
    if spec is not None and config.suits_kernel(*merged, dtype, spec):
        from warpfit.ops.small_gemm import gpu

        @cache
        def launch_for(address_bits: int, accumulate: bool, scaled: bool) -> Callable[..., None]:
            plan = config.plan(*merged, dtype, address_bits, spec)
            return gpu.prepare(plan, dtype, accumulate, scaled, device)

        def by_kernel(x: Tensor, y: Tensor, z: Tensor, alpha: Scalar, beta: Scalar) -> None:
            p, q, r = x.data_ptr(), y.data_ptr(), z.data_ptr()
            if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
                launch = launch_for((p | q | r) & 15, not is_zero(beta), True)
                return launch(p, q, r, each(alpha), each(beta))
            if alpha == 0:
                return by_reference(x, y, z, alpha, beta)
            return launch_for((p | q | r) & 15, beta != 0, False)(p, q, r, alpha, beta)

        return by_kernel
    if runs_loops(device) and config.suits_loop(*merged, dtype):
        from warpfit.ops.small_gemm import cpu

        def by_loop(x: Tensor, y: Tensor, z: Tensor, alpha: Scalar, beta: Scalar) -> None:
            if is_zero(alpha):
                return by_reference(x, y, z, alpha, beta)
            alpha, beta = (each(s) if isinstance(s, Tensor) else s for s in (alpha, beta))
            return cpu.gemm(merged, (x, y, z), alpha, beta)

        return by_loop
    return by_reference
