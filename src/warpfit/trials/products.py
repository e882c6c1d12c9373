"""Trials of the kernels that multiply, or that pass over the data."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import (
    beta_divergence,
    gemv,
    ger,
    gram,
    kron_matmul,
    residual,
    row_grams,
    small_gemm,
    sparse_mttkrp,
    spgemm,
    spmm,
    tensor_stats,
    ttm,
    ttv,
)
from warpfit.ops.csr import Csr
from warpfit.ops.divergence import Divergence
from warpfit.ops.kron_matmul import layer as kron_layer
from warpfit.ops.layout import Layout
from warpfit.ops.observed import Observed
from warpfit.ops.row_grams.marks import marks_of
from warpfit.ops.spgemm.plan import Plan
from warpfit.ops.spgemm.selection import Selection
from warpfit.ops.spmm.matrix import SparseMatrix
from warpfit.trials.draw import Draw


def _sparse(draw: Draw, rows: list[np.ndarray], width: int) -> Csr:
    pointers = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    columns = np.concatenate([np.sort(row) for row in rows], dtype=np.int32)
    values = draw.normal(len(columns))
    return Csr(draw.placed(pointers), draw.placed(columns), values, (len(rows), width))


def try_spgemm(draw: Draw) -> list[Tensor]:
    """Short and long rows, with columns near and far, reach each kind of accumulator."""
    choice, width, group = draw.generator.choice, 1 << 22, 64
    kinds = [*product((1, 7, 40, 300), (2000, width))]
    b_rows = [choice(span, length, replace=False) for length, span in kinds for _ in range(group)]
    a_rows = [
        kind * group + choice(group, entries, replace=False)
        for kind, entries in product(range(len(kinds)), (0, 1, 3, 6, 13, 26, 60))
    ]
    a, b = _sparse(draw, a_rows, len(b_rows)), _sparse(draw, b_rows, width)
    mask = _sparse(draw, [choice(2000, 100, replace=False) for _ in a_rows], width)
    masked = spgemm.multiply(a, b, None, Selection(mask))
    results = [*spgemm.multiply(a, b)[:3], Plan(a, b)(a, b).values, *masked[:3]]
    results.append(spgemm.derivative(a, b, masked, "b", None))
    if not draw.dtype.is_complex:  # sums of whole numbers tie alike in every type
        a, b = (x._replace(values=(4 * x.values).round()) for x in (a, b))
        results += spgemm.multiply(a, b, None, Selection(top_k=5, threshold=1))[:3]
    return results


def try_small_gemm(draw: Draw) -> list[Tensor]:
    a, b, c = draw.normal(5000, 4, 3).mT, draw.normal(5000, 4, 5), draw.normal(5000, 3, 5)
    run = small_gemm.prepare(Layout.of(a), Layout.of(b), Layout.of(c), draw.dtype, draw.device)
    run(a, b, c, 0.5, 2)
    return [c]


def try_gemv(draw: Draw) -> list[Tensor]:
    results = []
    for a in (draw.normal(37, 2000), draw.normal(300, 70).T):
        x, bias, out = draw.normal(a.shape[1]), draw.normal(len(a)), a.new_empty(len(a))
        gemv.prepare(Layout.of(a), "relu", draw.dtype, draw.device)(a, x, bias, out)
        results.append(out)
    return results


def try_ger(draw: Draw) -> list[Tensor]:
    a = draw.normal(37, 70)
    ger.prepare(Layout.of(a), draw.dtype, draw.device)(a, draw.normal(37), draw.normal(70), 0.5)
    return [a]


def try_kron_matmul(draw: Draw) -> list[Tensor]:
    run = kron_matmul.prepare(20, (9, 12), (7, 10), False, draw.dtype, draw.device)
    parts = draw.normal(20, 9 * 12), draw.normal(7, 9), draw.normal(10, 12), draw.normal(70)
    run(*parts, out := draw.normal(20, 70))
    layer = kron_layer.prepare((), (9, 12, 7, 10), (5, 6, 7, 8), draw.dtype, draw.device)
    sizes = (9 * 12,), (7, 8, 5, 6), (9, 5), (12, 6), (7, 7), (10, 8), (70,)
    return [out, layer(*(draw.normal(*size) for size in sizes))]


def try_ttm_float32(draw: Draw) -> list[Tensor]:
    views = draw.positive(3, 70, 132), draw.positive(200, 72, 1)
    return [ttm.ttm(x, draw.units(9, x.shape[1]), "highest", peak=1.0) for x in views]


try_ttm_float64 = try_ttm_float32


def try_ttv(draw: Draw) -> list[Tensor]:
    return [ttv.ttv(draw.normal(5, 7, 100, 12), draw.normal(5, 100))]


def try_gram(draw: Draw) -> list[Tensor]:
    return [gram.gram(x := draw.normal(6, 20, 44), x, "highest")]


def try_residual(draw: Draw) -> list[Tensor]:
    x, weights = draw.normal(20, 30, 40), draw.positive(5).double()
    factors = [draw.normal(5, size) for size in x.shape]
    return [residual.residual(x, weights, factors, None, axis) for axis in (None, 2)]


def try_tensor_stats(draw: Draw) -> list[Tensor]:
    stats = tensor_stats.tensor_stats(draw.normal(100, 300), None)
    return [torch.from_numpy(np.array(value)) for value in (*stats[:2], stats.least)]


def try_beta_divergence(draw: Draw) -> list[Tensor]:
    x, factors = draw.positive(131, 68), [draw.positive(2, 12, size) for size in (131, 68)]
    parts = beta_divergence.gradient_parts(x, factors, 0, Divergence(1, 1.0), "highest")
    return [part.sum(0).expand_as(factors[0]) for part in parts]


def try_row_grams(draw: Draw) -> list[Tensor]:
    mask = draw.positive(9, 70, 33) > 0.3
    factors = [draw.units(2, 7, size) for size in mask.shape]
    if draw.for_reference:  # the op has none of its own, but means this
        pairs = [factor[:, :, None] * factor[:, None] for factor in factors[1:]]
        return [torch.einsum("ijk,mrsj,mrsk->mirs", mask.double(), *pairs)]
    grams = torch.stack([factor.double() @ factor.double().mT for factor in factors])
    marks = marks_of(mask.to(draw.dtype), Observed(mask), 0, [])
    return [row_grams.row_grams(marks, factors, grams, 0)]


def try_sparse_mttkrp(draw: Draw) -> list[Tensor]:
    rows, *indices = draw.integers(40, 3, 3000)
    entries = indices, draw.normal(3000), [draw.normal(40, 12), draw.normal(40, 12)], 40
    places = torch.stack([rows.sort().values, *indices])
    counts = places, draw.positive(3000), [draw.positive(2, 10, 40) for _ in places]
    return [
        sparse_mttkrp.sparse_mttkrp(rows.sort().values, *entries, rows_rise=True),
        sparse_mttkrp.sparse_mttkrp(rows, *entries, rows_rise=False),
        *(sparse_mttkrp.model_sums(*counts, 0, term, 2.0) for term in ("quotient", "loss")),
    ]


def try_spmm(draw: Draw) -> list[Tensor]:
    rows, columns = (draw.positive(90, 300) > 0.7).nonzero().int().T.contiguous()
    x = SparseMatrix(rows, columns, draw.positive(len(rows)), (90, 300))
    own, other = draw.positive(2, 12, 90), draw.positive(2, 12, 300)
    return [spmm.spmm(x, own, other, "plain"), spmm.spmm(x, own, other, "quotient")]
