"""`batched_gemm`."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import as_array
from warpfit.data.inputs.labels import labelled_like
from warpfit.ops import small_gemm
from warpfit.ops.layout import contiguous
from warpfit.ops.small_gemm.reference import Scalar, is_zero, times
from warpfit.products import dispatch
from warpfit.products.dispatch import (
    Metadata,
    is_watched,
    layout_of,
    metadata,
    with_mapped_axis_first,
)
from warpfit.products.inputs import call_on_tensors, common_dtype, scalar, strided
from warpfit.products.outputs import OverlapCheck, check_no_self_overlap, checked_copy
from warpfit.runtime.memory import allocate


def batched_gemm(a: Any, b: Any, *, alpha: Any = 1, beta: Any = 0, out: Any = None) -> Any:
    """Multiply many small matrices: `alpha * a @ b + beta * out`.

    Leading axes broadcast, as in `numpy.matmul`. Transposed, conjugated, padded and broadcast
    operands are not copied.

    Parameters
    ----------
    a : array
        A stack of matrices, of shape `(..., m, k)`, from NumPy, torch, CuPy, xarray or pandas.
    b : array
        A stack of matrices, of shape `(..., k, n)`. Axes are matched by position, not by label.
    alpha : number or array, default=1
        The scale of the product: one for all, or an array of shape `(...)` or `(..., 1, 1)` with
        one for each matrix. Where it is 0, `a` and `b` have no effect, even if they are NaN. It
        may be complex only if they are.
    beta : number or array, default=0
        Likewise the scale of what `out` holds.
    out : NumPy, torch or CuPy array, default=None
        Where to write the result. It must have the result's shape and type.

    Returns
    -------
    array
        Of shape `(..., m, n)`. It is `out` if that is given, and otherwise the same kind of array
        as `a`, with the labels that still apply.

    Raises
    ------
    ValueError
        Before anything is written, if the shapes do not match, `beta` is not 0 and there is no
        `out`, entries of `out` share memory, or `out` shares an element with an input. Interleaved
        views of one buffer are fine, and so is an input that had to be copied.

    Notes
    -----
    The product runs where its torch or CuPy inputs are, and other inputs follow them. With none, it
    runs on the CPU. It does not wait for the GPU, and checks no values. Types are promoted as in
    PyTorch, and integers and booleans count as float64. float16 and bfloat16 are summed in float32.

    | case | runs on |
    |---|---|
    | GPU, with m, n and k up to 32, in any real or complex floating type | warpfit's kernel |
    | float64 and complex128 from m·n·k = 28³, on a GPU with float64 tensor cores | cuBLAS |
    | CPU, float32 or float64, up to 32, from 4,096 matrices on one batch axis | a compiled loop |
    | larger sizes, more than three batch axes, and all else | PyTorch |

    Batch axes count after merging those that are contiguous in all three arrays. The compiled loop
    uses `torch.get_num_threads()` threads. The first call with a new matrix size, type or layout
    compiles for about 0.3 s, and the result is kept on disk. A new batch size compiles nothing.

    Torch inputs get derivatives of any order, in reverse and forward mode and under `torch.func`.
    Autocast changes no type. Kernels go to the current stream, so a CUDA graph can capture them
    with no warm-up. It traces under `torch.compile(fullgraph=True)`. There, and under autograd, it
    is the op `torch.ops.warpfit.batched_gemm`, and `out` or an array of scales costs another pass.

    See Also
    --------
    gemm_strided_batched : The same product in the form of BLAS.

    References
    ----------
    Jhurani, C. and Mullowney, P. (2015). A GEMM interface and implementation on NVIDIA GPUs for
    multiple small matrices. Journal of Parallel and Distributed Computing 75, 133-140.
    https://doi.org/10.1016/j.jpdc.2014.09.003

    Examples
    --------
    Turn each of three matrices by a quarter turn, which they all share.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> turn, stack = np.array([[0.0, -1], [1, 0]]), np.arange(1.0, 13).reshape(3, 2, 2)
    >>> turned = wf.batched_gemm(turn, stack)
    >>> turned.shape, turned[0].tolist()
    ((3, 2, 2), [[-3.0, -4.0], [1.0, 2.0]])
    """
    if out is None and (_is_array(beta) or beta != 0):
        raise ValueError("beta is not 0, so out must be given: it is what beta multiplies")
    if torch.compiler.is_compiling():
        scales = [x for x in (alpha, beta) if not isinstance(x, Tensor)]
        if dispatch.can_trace([a, b, out], scales):
            return _watched(a, b, alpha, beta, out)
        return torch.compiler.disable(batched_gemm)(a, b, alpha=alpha, beta=beta, out=out)
    if (call := _prepare(metadata(a), metadata(b), metadata(out))) is None:
        if isinstance(alpha, Tensor) and is_watched(alpha) and not isinstance(a, Tensor):
            array = as_array(a, "a")  # only a tensor can carry the result's gradient
            a = strided(array, common_dtype([array]), alpha.device)
        product = partial(batched_gemm, alpha=alpha, beta=beta)
        result = call_on_tensors(product, {"a": a, "b": b, "out": out}, "out")
        if out is None and result.shape[:-1] == np.shape(a)[:-1]:
            return labelled_like(result, a, [*range(result.ndim - 1), None])
        return result
    shape, overlap, run = call
    alpha, beta = _scale(alpha, "alpha", shape, a), _scale(beta, "beta", shape, a)
    arrays = [x for x in (alpha, beta) if isinstance(x, Tensor)]
    if is_watched(a, b, out, *arrays):
        if out is not None and not torch._C._are_functorch_transforms_active():
            overlap.check(out, a, b)
        return _watched(a, b, alpha, beta, out)
    if out is None:
        out = allocate(shape, a)
    else:
        overlap.check(out, a, b)
        alpha, beta = (_apart_from(out, alpha), _apart_from(out, beta)) if arrays else (alpha, beta)
        torch.autograd.graph.increment_version(out)
    run(a, b, out, alpha, beta)
    return out


def _is_array(scale: Any) -> bool:
    return isinstance(scale, (Tensor, list, tuple)) or (
        hasattr(scale, "shape") and not isinstance(scale, np.generic)
    )


def _scale(scale: Any, name: str, shape: Sequence[int], like: Tensor) -> Scalar:
    """A number, or a tensor that broadcasts to the batch of a result of that shape."""
    if type(scale) in (int, float) or not _is_array(scale):
        return scalar(scale, name, like.dtype)
    array, batch = as_array(scale, name), shape[:-2]
    if common_dtype([array]).is_complex and not like.is_complex():
        raise TypeError(f"{name} must be real, since the arrays are real")
    each = strided(array, torch.promote_types(like.dtype, torch.float32), like.device)
    if each.ndim > len(batch) and each.shape[-2:] == (1, 1):
        each = each[..., 0, 0]
    pairs = zip(each.shape[::-1], batch[::-1], strict=False)
    if each.ndim > len(batch) or any(own != 1 and own != size for own, size in pairs):
        raise ValueError(
            f"{name} has shape {(*array.shape,)}, but must have one number for each matrix, or "
            f"broadcast to that: {(*batch,)}"
        )
    return each


def _apart_from(out: Tensor, scale: Scalar) -> Scalar:
    """A copy, if it lies in the memory that is about to be written."""
    if not isinstance(scale, Tensor):
        return scale
    start, span = out.data_ptr(), layout_of(metadata(out)).span * out.itemsize
    reach = layout_of(metadata(scale)).span * scale.itemsize
    return scale.clone() if -reach < scale.data_ptr() - start < span else scale


@lru_cache(maxsize=4096)
def _prepare(
    left: Metadata, right: Metadata, out: Metadata
) -> tuple[tuple[int, ...], OverlapCheck, small_gemm.Product] | None:
    if (kind := dispatch.uniform_kind([left, right], [out])) is None:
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
    check_no_self_overlap(c, "out")
    overlap = OverlapCheck(dtype.itemsize, "out", c, a=a, b=b)
    return shape, overlap, small_gemm.prepare(a, b, c, dtype, device)


# Autograd and torch.compile see a registered op. Plain calls skip it: dispatch doubles their time.
def _watched(a: Tensor, b: Tensor, alpha: Scalar, beta: Scalar, out: Tensor | None) -> Tensor:
    dtype = common_dtype([a, b])
    if isinstance(alpha, Tensor):
        sums = torch.promote_types(dtype, torch.float32)  # a 16-bit product could overflow
        result = watched_product(a.to(sums), b.to(sums), 1)
        result = times(_scale(alpha, "alpha", result.shape, result), result)
    else:
        result = watched_product(a.to(dtype), b.to(dtype), alpha)
    if out is not None and not is_zero(beta) and out.shape == result.shape:
        # A copy, since the gradient of beta needs what is about to be overwritten.
        before = out.clone() if isinstance(beta, Tensor) else out
        result = result + times(_scale(beta, "beta", out.shape, out), before)
    return checked_copy(result.to(dtype), out)


def watched_product(a: Tensor, b: Tensor, alpha: complex) -> Tensor:
    if torch.compiler.is_compiling():  # which cannot trace a function that has a `jvp`
        return torch.ops.warpfit.batched_gemm(a, b, alpha)
    return _Product.apply(a, b, alpha)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, alpha: complex) -> Tensor:
        return torch.ops.warpfit.batched_gemm(a, b, alpha)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        *operands, ctx.alpha = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        alpha = ctx.alpha.conjugate() if isinstance(ctx.alpha, complex) else ctx.alpha
        return (
            watched_product(grad, b.mH, alpha).sum_to_size(a.shape) if wanted[0] else None,
            watched_product(a.mH, grad, alpha).sum_to_size(b.shape) if wanted[1] else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, a_change: Tensor, b_change: Tensor, _alpha: None) -> Tensor:
        with dispatch.primals_of(ctx.saved_tensors) as (a, b):
            return watched_product(a_change, b, ctx.alpha) + watched_product(a, b_change, ctx.alpha)

    @staticmethod
    def vmap(info: Any, axes: tuple, a: Tensor, b: Tensor, alpha: complex) -> tuple[Tensor, int]:
        return batched_gemm(*with_mapped_axis_first([a, b], axes[:2]), alpha=alpha), 0


def _unwatched(a: Tensor, b: Tensor, alpha: complex) -> Tensor:
    a, b = (x.to(common_dtype([a, b])).resolve_neg() for x in (a, b))
    call = _prepare(metadata(a), metadata(b), None)
    if call is None:
        raise ValueError(f"the inputs are on different devices, {a.device} and {b.device}")
    shape, _, run = call
    run(a, b, out := allocate(shape, a), alpha, 0)
    return out


_OP = "warpfit::batched_gemm"
torch.library.define(_OP, "(Tensor a, Tensor b, Scalar alpha) -> Tensor")
torch.library.impl(_OP, "default", _unwatched)
torch.library.register_fake(_OP, lambda a, b, alpha: a.new_empty((a @ b).shape))
torch.library.register_autograd(_OP, _Product.backward, setup_context=_Product.setup_context)
