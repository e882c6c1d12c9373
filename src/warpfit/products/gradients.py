"""The tensor products as autograd functions. Their backward passes run on the same ops."""

from typing import Any

from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from warpfit.ops.gram import gram
from warpfit.ops.mttkrp import mttkrps
from warpfit.ops.reconstruct import reconstruct
from warpfit.ops.ttm import ttm
from warpfit.runtime.precision import Precision


class TTM(Function):
    """`x (before, depth, after)` times `matrix (columns, depth)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, precision: Precision) -> Tensor:
        ctx.save_for_backward(x, matrix)
        ctx.precision = precision
        return ttm(x, matrix, precision)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            ttm(grad, matrix.mH, ctx.precision) if ctx.needs_input_grad[0] else None,
            gram(grad, x.conj(), ctx.precision) if ctx.needs_input_grad[1] else None,
            None,
        )


class MTTKRP(Function):
    """Factors and result are `(rank, size)`. The factor of `mode` gives only its shape."""

    @staticmethod
    def forward(ctx: Any, mode: int, precision: Precision, x: Tensor, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(x, *factors)
        ctx.mode, ctx.precision = mode, precision
        return next(mttkrps(x, factors, [mode], precision))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *factors = ctx.saved_tensors
        # The product is linear in each input, so a gradient is the same sum with that one left out.
        factors[ctx.mode] = grad.conj().contiguous()
        wanted = [mode for mode in range(x.ndim) if ctx.needs_input_grad[3 + mode]]
        products = dict(zip(wanted, mttkrps(x, factors, wanted, ctx.precision), strict=True))
        grads = [reconstruct(factors) if ctx.needs_input_grad[2] else None]
        grads += [products.get(mode) for mode in range(x.ndim)]
        return None, None, *(None if g is None else g.conj().resolve_conj() for g in grads)
