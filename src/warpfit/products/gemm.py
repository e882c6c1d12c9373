"""`batched_gemm`."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.labels import labelled_like
from warpfit.ops import small_gemm
from warpfit.ops.layout import contiguous
from warpfit.products.inputs import common_dtype, scalar, through_tensors
from warpfit.products.outputs import Separation, allocate, check_distinct_cells, store
from warpfit.products.routes import Description, can_trace, describe, layout_of, needs_graph, ready


def batched_gemm(a: Any, b: Any, *, alpha: complex = 1, beta: complex = 0, out: Any = None) -> Any:
    """`alpha * a @ b + beta * out` for stacks of matrices `(..., m, k)` and `(..., k, n)`.

    Leading axes broadcast. Transposed, conjugated, padded and broadcast operands are used in
    place. `out` is overwritten and returned; it is not read if `beta` is 0. Without it, the
    result is the kind of array that `a` is. Sizes up to 32 run on our kernel.
    """
    if beta != 0 and out is None:
        raise ValueError("beta is not 0, so out must be given: it is what beta multiplies")
    if torch.compiler.is_compiling():
        if can_trace([a, b, out], [alpha, beta]):
            return _traceable(a, b, alpha, beta, out)
        return torch.compiler.disable(batched_gemm)(a, b, alpha=alpha, beta=beta, out=out)
    if (call := _prepare(describe(a), describe(b), describe(out))) is None:
        product = partial(batched_gemm, alpha=alpha, beta=beta)
        result = through_tensors(product, {"a": a, "b": b, "out": out}, "out")
        if out is None and result.shape[:-1] == np.shape(a)[:-1]:
            return labelled_like(result, a, [*range(result.ndim - 1), None])
        return result
    shape, dtype, separation, run = call
    alpha, beta = scalar(alpha, "alpha", dtype), scalar(beta, "beta", dtype)
    if out is not None:
        separation.check(out, a, b)
    if needs_graph(a, b, out):
        return _traceable(a, b, alpha, beta, out)
    if out is None:
        out = allocate(shape, a)
    else:
        torch.autograd.graph.increment_version(out)
    run(a, b, out, alpha, beta)
    return out


class _Call(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    separation: Separation
    run: small_gemm.Product


@lru_cache(maxsize=4096)
def _prepare(left: Description, right: Description, out: Description) -> _Call | None:
    if (kind := ready([left, right], [out])) is None:
        return None
    (dtype, device), a, b = kind, layout_of(left), layout_of(right)
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{shapes}, but they must be (..., m, k) and (..., k, n)")
    try:
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        raise ValueError(f"{shapes}, whose leading axes do not broadcast") from None
    c = contiguous(shape) if out is None else layout_of(out)
    if c.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {c.shape}")
    check_distinct_cells(c, "out")
    separation = Separation(dtype.itemsize, "out", c, a=a, b=b)
    return _Call(shape, dtype, separation, small_gemm.prepare(a, b, c, dtype, device))


# Autograd and torch.compile see a registered op. Plain calls skip it: dispatch doubles their time.
def _traceable(a: Tensor, b: Tensor, alpha: complex, beta: complex, out: Tensor | None) -> Tensor:
    dtype = common_dtype([a, b])
    product = torch.ops.warpfit.batched_gemm(a.to(dtype), b.to(dtype), alpha)
    if out is None:
        return product
    return store(product + beta * out if beta != 0 and out.shape == product.shape else product, out)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.alpha = inputs[2].conjugate() if isinstance(inputs[2], complex) else inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    product, wanted = torch.ops.warpfit.batched_gemm, ctx.needs_input_grad
    return (
        product(grad, b.mH, ctx.alpha).sum_to_size(a.shape) if wanted[0] else None,
        product(a.mH, grad, ctx.alpha).sum_to_size(b.shape) if wanted[1] else None,
        None,
    )


_OP = "warpfit::batched_gemm"
torch.library.define(_OP, "(Tensor a, Tensor b, Scalar alpha) -> Tensor")
torch.library.impl(_OP, "default", lambda a, b, alpha: batched_gemm(a, b, alpha=alpha))
torch.library.register_fake(_OP, lambda a, b, alpha: a.new_empty((a @ b).shape))
torch.library.register_autograd(_OP, _backward, setup_context=_save)
