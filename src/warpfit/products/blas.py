"""`gemm_strided_batched`: the BLAS form of `batched_gemm`, after Jhurani and Mullowney (2015)."""

from functools import lru_cache
from typing import Any

import torch

from warpfit.data.inputs import checks
from warpfit.ops import small_gemm
from warpfit.ops.layout import Layout
from warpfit.products.gemm import batched_gemm
from warpfit.products.inputs import scalar, through_tensors
from warpfit.products.outputs import Separation, check_distinct_cells
from warpfit.products.routes import Description, describe, layout_of, needs_graph, ready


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
    """`C[p] = alpha * op(A[p]) @ op(B[p]) + beta * C[p]` for each p below `batch`. Returns `c`.

    `a`, `b` and `c` are flat buffers of column-major matrices: entry (i, j) of A[p] is
    `a[i + j * lda + p * lda2]`. A second leading dimension of 0 shares one matrix. `op` is "n"
    (none), "t" (transpose) or "c" (conjugate transpose), and op(A[p]) is m × k.
    """

    def again(a: Any, b: Any, c: Any) -> Any:
        return gemm_strided_batched(
            transa, transb, m, n, k, alpha, a, lda, lda2, b, ldb, ldb2, beta, c, ldc, ldc2, batch
        )

    if torch.compiler.is_compiling():
        return torch.compiler.disable(again)(a, b, c)
    sizes = (transa, transb, m, n, k, lda, lda2, ldb, ldb2, ldc, ldc2, batch)
    if (call := _prepare(describe(a), describe(b), describe(c), *sizes)) is None:
        return through_tensors(again, {"a": a, "b": b, "c": c}, "c")
    layouts, dtype, separation, run = call
    separation.check(c, a, b)
    if needs_graph(a, b, c):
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
    left: Description, right: Description, out: Description, transa: str, transb: str, *sizes: int
) -> tuple[list[Layout], torch.dtype, Separation, small_gemm.Product] | None:
    if (kind := ready([left, right, out])) is None:
        return None
    (dtype, device), (m, n, k, lda, lda2, ldb, ldb2, ldc, ldc2, batch) = kind, sizes
    named = {"m": m, "n": n, "k": k, "batch": batch}
    m, n, k, batch = (checks.at_least(size, name, 0) for name, size in named.items())
    a = _matrices("a", transa, (batch, m, k), lda, lda2, layout_of(left), dtype.is_complex)
    b = _matrices("b", transb, (batch, k, n), ldb, ldb2, layout_of(right), dtype.is_complex)
    c = _matrices("c", "n", (batch, m, n), ldc, ldc2, layout_of(out), dtype.is_complex)
    check_distinct_cells(c, "c", f"Make ldc2 at least {ldc * n}")
    separation = Separation(dtype.itemsize, "c", c, a=a, b=b)
    return [a, b, c], dtype, separation, small_gemm.prepare(a, b, c, dtype, device)
