"""`gemm_strided_batched`: the BLAS form of `batched_gemm`, after Jhurani and Mullowney (2015)."""

from functools import lru_cache
from typing import Any

import torch

from warpfit.data.inputs import checks
from warpfit.ops import small_gemm
from warpfit.ops.layout import Layout
from warpfit.products.dispatch import Metadata, layout_of, metadata, needs_dispatcher, uniform_kind
from warpfit.products.gemm import batched_gemm
from warpfit.products.inputs import call_on_tensors, scalar
from warpfit.products.outputs import OverlapCheck, check_no_self_overlap


def gemm_strided_batched(
    transa: str,
    transb: str,
    m: int,
    n: int,
    k: int,
    alpha: complex,
    a: Any,
    lda: int,
    lda2: int,
    b: Any,
    ldb: int,
    ldb2: int,
    beta: complex,
    c: Any,
    ldc: int,
    ldc2: int,
    batch: int,
) -> Any:
    """Multiply many small matrices in flat buffers, with the arguments of BLAS.

    For each p below `batch`, it sets `C[p] = alpha * op(A[p]) @ op(B[p]) + beta * C[p]`. The
    matrices are column-major: entry (i, j) of A[p] is `a[i + j * lda + p * lda2]`. The second
    leading dimension replaces an array of pointers.

    Parameters
    ----------
    transa : {"n", "t", "c"}
        The op on A[p]: none, the transpose, or the conjugate transpose. Capitals work too.
    transb : {"n", "t", "c"}
        The op on B[p].
    m : int
        The rows of op(A[p]) and of C[p].
    n : int
        The columns of op(B[p]) and of C[p].
    k : int
        The columns of op(A[p]), and the rows of op(B[p]).
    alpha : number
        The scale of the product. If it is 0, `a` and `b` are not read.
    a : array
        The one-dimensional buffer of the matrices A[p].
    lda : int
        The leading dimension of `a`: the elements from one column to the next. It is at least the
        number of rows of A[p] as stored.
    lda2 : int
        The elements from one matrix of `a` to the next. 0 shares one matrix.
    b : array
        The one-dimensional buffer of the matrices B[p].
    ldb : int
        The leading dimension of `b`: the elements from one column to the next. It is at least the
        number of rows of B[p] as stored.
    ldb2 : int
        The elements from one matrix of `b` to the next. 0 shares one matrix.
    beta : number
        The scale of what `c` holds. If it is 0, `c` is not read.
    c : NumPy, torch or CuPy array
        The one-dimensional buffer of the matrices C[p]. It is updated in place, and must have the
        result's type.
    ldc : int
        The leading dimension of `c`, at least `m`.
    ldc2 : int
        The elements from one matrix of `c` to the next. The matrices must not overlap.
    batch : int
        The number of products.

    Returns
    -------
    array
        `c` itself.

    Raises
    ------
    ValueError
        Before anything is written, if a leading dimension is too small or runs off its buffer,
        entries of `c` share memory, or `c` shares an element with `a` or `b`.

    Notes
    -----
    Devices, types and kernels are those of `batched_gemm`.

    Torch inputs get gradients, of second order too, but forward-mode differentiation and
    `torch.func` transforms are not supported. Kernels go to the current stream, so a CUDA graph can
    capture them with no warm-up. It breaks the graph of `torch.compile`.

    See Also
    --------
    batched_gemm : The same product on stacks of matrices.

    References
    ----------
    Jhurani, C. and Mullowney, P. (2015). A GEMM interface and implementation on NVIDIA GPUs for
    multiple small matrices. Journal of Parallel and Distributed Computing 75, 133-140.
    https://doi.org/10.1016/j.jpdc.2014.09.003

    Examples
    --------
    Multiply two matrices of 2 × 2 by one shared column of ones, which sums their rows.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> a, b, c = np.arange(8.0), np.ones(2), np.empty(4)
    >>> wf.gemm_strided_batched("n", "n", 2, 1, 2, 1, a, 2, 4, b, 2, 0, 0, c, 2, 2, 2).tolist()
    [2.0, 4.0, 10.0, 12.0]
    """

    def again(a: Any, b: Any, c: Any) -> Any:
        return gemm_strided_batched(
            transa, transb, m, n, k, alpha, a, lda, lda2, b, ldb, ldb2, beta, c, ldc, ldc2, batch
        )

    if torch.compiler.is_compiling():
        return torch.compiler.disable(again)(a, b, c)
    sizes = (transa, transb, m, n, k, lda, lda2, ldb, ldb2, ldc, ldc2, batch)
    if (call := _prepare(metadata(a), metadata(b), metadata(c), *sizes)) is None:
        return call_on_tensors(again, {"a": a, "b": b, "c": c}, "c")
    layouts, dtype, overlap, run = call
    overlap.check(c, a, b)
    if needs_dispatcher(a, b, c):
        x, y, z = map(Layout.view, layouts, (a, b, c))
        batched_gemm(x, y, alpha=alpha, beta=beta, out=z)
    else:
        run(a, b, c, scalar(alpha, "alpha", dtype), scalar(beta, "beta", dtype))
        torch.autograd.graph.increment_version(c)
    return c


def _matrices(
    name: str,
    op: Any,
    shape: tuple[int, int, int],
    ld: Any,
    ld2: Any,
    buffer: Layout,
    is_complex: bool,
) -> Layout:
    """The layout of op(matrices), which has `shape`."""
    if not isinstance(op, str) or op.lower() not in ("n", "t", "c"):
        raise ValueError(f"trans{name} must be 'n', 't' or 'c', not {op!r}")
    if len(buffer.shape) != 1:
        raise ValueError(
            f"{name} must be a flat buffer, but has shape {buffer.shape}. Flatten it in "
            "its memory order, or use batched_gemm"
        )
    plain, (step,) = op.lower() == "n", buffer.strides
    ld = checks.at_least(ld, f"ld{name}", max(shape[1 if plain else 2], 1))
    strides = (checks.at_least(ld2, f"ld{name}2", 0), *((1, ld) if plain else (ld, 1)))
    if (needed := Layout(shape, strides).span) > buffer.shape[0]:
        raise ValueError(
            f"{name} has {buffer.shape[0]} elements, but the sizes, ld{name}, ld{name}2 and batch "
            f"need {needed}"
        )
    conjugated = buffer.conjugated != (is_complex and op.lower() == "c")
    return Layout(shape, tuple(step * stride for stride in strides), conjugated)


@lru_cache(maxsize=4096, typed=True)
def _prepare(
    left: Metadata, right: Metadata, out: Metadata, transa: str, transb: str, *sizes: int
) -> tuple[list[Layout], torch.dtype, OverlapCheck, small_gemm.Product] | None:
    if (kind := uniform_kind([left, right, out])) is None:
        return None
    (dtype, device), (m, n, k, lda, lda2, ldb, ldb2, ldc, ldc2, batch) = kind, sizes
    named = {"m": m, "n": n, "k": k, "batch": batch}
    m, n, k, batch = (checks.at_least(size, name, 0) for name, size in named.items())
    a = _matrices("a", transa, (batch, m, k), lda, lda2, layout_of(left), dtype.is_complex)
    b = _matrices("b", transb, (batch, k, n), ldb, ldb2, layout_of(right), dtype.is_complex)
    c = _matrices("c", "n", (batch, m, n), ldc, ldc2, layout_of(out), dtype.is_complex)
    check_no_self_overlap(c, "c", f"Make ldc2 at least {ldc * n}")
    overlap = OverlapCheck(dtype.itemsize, "c", c, a=a, b=b)
    return [a, b, c], dtype, overlap, small_gemm.prepare(a, b, c, dtype, device)
