"""`batched_gemm`."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.labels import labelled_like
from warpfit.ops import small_gemm
from warpfit.ops.layout import contiguous
from warpfit.products import dispatch
from warpfit.products.dispatch import Metadata, layout_of, metadata, needs_dispatcher
from warpfit.products.inputs import call_on_tensors, common_dtype, scalar
from warpfit.products.outputs import OverlapCheck, allocate, check_no_self_overlap, checked_copy


def batched_gemm(a: Any, b: Any, *, alpha: complex = 1, beta: complex = 0, out: Any = None) -> Any:
    """Multiply many small matrices: `alpha * a @ b + beta * out`.

    Leading axes broadcast, as in `numpy.matmul`. Transposed, conjugated, padded and broadcast
    operands are not copied.

    Parameters
    ----------
    a : array
        A stack of matrices, of shape `(..., m, k)`, from NumPy, torch, CuPy, xarray or pandas.
    b : array
        A stack of matrices, of shape `(..., k, n)`. Axes are matched by position, not by label.
    alpha : number, default=1
        The scale of the product. If it is 0, `a` and `b` are not read. It may be complex only if
        the arrays are.
    beta : number, default=0
        The scale of what `out` holds. If it is 0, `out` is not read.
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

    Torch inputs get gradients, of second order too, but forward-mode differentiation and
    `torch.func` transforms are not supported. Kernels go to the current stream, so a CUDA graph can
    capture them with no warm-up. It traces under `torch.compile(fullgraph=True)`. There, and under
    autograd, it is the op `torch.ops.warpfit.batched_gemm`, and `out` costs a copy.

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
    if beta != 0 and out is None:
        raise ValueError("beta is not 0, so out must be given: it is what beta multiplies")
    if torch.compiler.is_compiling():
        if dispatch.can_trace([a, b, out], [alpha, beta]):
            return _registered_op(a, b, alpha, beta, out)
        return torch.compiler.disable(batched_gemm)(a, b, alpha=alpha, beta=beta, out=out)
    if (call := _prepare(metadata(a), metadata(b), metadata(out))) is None:
        product = partial(batched_gemm, alpha=alpha, beta=beta)
        result = call_on_tensors(product, {"a": a, "b": b, "out": out}, "out")
        if out is None and result.shape[:-1] == np.shape(a)[:-1]:
            return labelled_like(result, a, [*range(result.ndim - 1), None])
        return result
    shape, dtype, overlap, run = call
    alpha, beta = scalar(alpha, "alpha", dtype), scalar(beta, "beta", dtype)
    if out is not None:
        overlap.check(out, a, b)
    if needs_dispatcher(a, b, out):
        return _registered_op(a, b, alpha, beta, out)
    if out is None:
        out = allocate(shape, a)
    else:
        torch.autograd.graph.increment_version(out)
    run(a, b, out, alpha, beta)
    return out


@lru_cache(maxsize=4096)
def _prepare(
    left: Metadata, right: Metadata, out: Metadata
) -> tuple[tuple[int, ...], torch.dtype, OverlapCheck, small_gemm.Product] | None:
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
    return shape, dtype, overlap, small_gemm.prepare(a, b, c, dtype, device)


# Autograd and torch.compile see a registered op. Plain calls skip it: dispatch doubles their time.
def _registered_op(
    a: Tensor, b: Tensor, alpha: complex, beta: complex, out: Tensor | None
) -> Tensor:
    dtype = common_dtype([a, b])
    product = torch.ops.warpfit.batched_gemm(a.to(dtype), b.to(dtype), alpha)
    if out is not None and beta != 0 and out.shape == product.shape:
        product = product + beta * out
    return checked_copy(product, out)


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
