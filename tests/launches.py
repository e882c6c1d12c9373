"""A launch of each path through each kernel, for tests that only compile them."""

from dataclasses import replace

import numpy as np
import torch

from tests.helpers import DTYPES, H100
from tests.ops import test_distance_ops, test_layer_ops, test_mbp_ops
from tests.ops.test_als_update import make_models
from warpfit.ops import (
    als_update,
    beta_divergence,
    column_step,
    core_step,
    count_step,
    distances,
    fold_update,
    gemv,
    ger,
    kron_matmul,
    nmf_update,
    nnls,
    orthonormalise,
    perturb,
    ragged,
    row_grams,
    row_step,
    small_gemm,
    small_linalg,
    smo,
    spmm,
    subspace_steps,
)
from warpfit.ops.clusters import ClusterSums, squared_errors
from warpfit.ops.column_step.rule import SMOOTH, SPARSE, UNIMODAL, Rule
from warpfit.ops.distances.points import Points
from warpfit.ops.divergence import Divergence
from warpfit.ops.fold_update.layout import Blocks
from warpfit.ops.gram import gram
from warpfit.ops.kron_matmul import layer as kron_layer
from warpfit.ops.layout import Layout, contiguous
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate, MovingFactor
from warpfit.ops.observed import Observed
from warpfit.ops.online_map import online_map
from warpfit.ops.perturb.noise import Noise
from warpfit.ops.ragged.runs import Runs
from warpfit.ops.residual import residual, tucker_residual
from warpfit.ops.row_grams.marks import marks_of
from warpfit.ops.smo.duals import SetMatrices
from warpfit.ops.sparse_dots import sparse_dots
from warpfit.ops.sparse_mttkrp import model_sums, sparse_mttkrp
from warpfit.ops.sparse_rows import SparseRows
from warpfit.ops.spgemm.kernels import compaction_for, kernels_for, scatter_for
from warpfit.ops.spmm.matrix import SparseMatrix
from warpfit.ops.ttm import ttm, ttm_around
from warpfit.ops.ttv import ttv


def launch_ttm(dtype):
    for view in ((4, 8, 1), (4, 8, 4)):
        ttm(torch.ones(view, dtype=dtype), torch.ones(32, 8, dtype=dtype), "highest")
    ttm_around(torch.ones(4, 8, 6, dtype=dtype), torch.ones(32, 24, dtype=dtype), "highest")


def launch_coarse_ttm(dtype):
    for precision in ("high", "fast"):
        ttm(torch.ones(4, 8, 1, dtype=dtype), torch.ones(64, 8, dtype=dtype), precision)


def launch_bounded_ttm(dtype):
    for view, columns, precision in [
        ((4, 8, 1), 128, "highest"),
        ((4, 8, 4), 128, "highest"),
        ((4, 7, 1), 8, "highest"),
        ((4, 8, 6), 32, "fast"),
    ]:
        x, matrix = torch.ones(view, dtype=dtype), torch.ones(columns, view[1], dtype=dtype)
        ttm(x, matrix, precision, peak=1.0)


def launch_ttv(dtype):
    for after in (1, 4):
        ttv(torch.ones(2, 4, 100, after, dtype=dtype), torch.ones(2, 100, dtype=dtype))


def launch_gram(dtype):
    for size, after in [(8, 1), (32, 4), (100, 1), (100, 4)]:
        gram(x := torch.ones(4, size, after, dtype=dtype), x, "highest")


def launch_residual(dtype):
    for weights in (torch.ones(1).double(), torch.ones(1, dtype=dtype)):
        residual(torch.ones(4, 4, dtype=dtype), weights, [torch.ones(1, 4)] * 2)


def launch_masked(dtype):
    from warpfit.ops.tensor_stats import gpu as tensor_stats

    x, model = torch.ones(4, 4, dtype=dtype), (torch.ones(1).double(), [torch.ones(1, 4)] * 2)
    for mask in (None, x > 0):
        for axis in (None, 0, 1):
            residual(x, *model, Observed(mask), axis)
        tucker_residual(x, x.double(), [None, None], Observed(mask), x.clone())
        tucker_residual(x, x, [None, None], Observed(mask), x.clone())
        tensor_stats.tensor_stats(x, mask, H100)
        for ones in (False, True):
            matrix = torch.ones(128 if ones else 16, 4, dtype=dtype)
            for view in (x[None], x[..., None]):
                ttm(view, matrix, "highest", peak=1.0, observed=Observed(mask, ones))
    ttm(x[None], torch.ones(128, 4, dtype=dtype), "highest", observed=Observed(mask))


def launch_small_solves(dtype):
    for rank in (20, 64, 65):
        orthonormalise.orthonormalise(torch.ones(rank, 100, dtype=dtype))
    subspace_steps.subspace_steps(torch.ones(9, 9), torch.ones(3, 9, dtype=dtype), 2, 1.0)
    for rank in (20, 512):
        rows = torch.ones(1, 1, rank, dtype=dtype)
        nnls.nnls(torch.ones(1, 1, rank, rank, dtype=dtype), rows, rows, rows, 1)


def launch_sparse_mttkrp(dtype):
    places, values = torch.zeros(200, dtype=torch.long), torch.ones(200, dtype=dtype)
    for others, rows_rise in [(2, False), (10, True)]:
        factors = [torch.ones(1, 32, dtype=dtype)] * others
        sparse_mttkrp(places, [places] * others, values, factors, 1, rows_rise=rows_rise)
    for term in ("quotient", "loss"):
        model_sums(places.expand(3, -1), values, [values[:20].view(1, 20, 1)] * 3, 0, term, 1.0)


def launch_other_models(dtype):
    for kind, size in [(UNIMODAL, 4), (SPARSE, 4), (SMOOTH, 3000)]:
        models = make_models(1, 3, size, dtype, "cpu")
        models, rows = replace(models, penalties=models.grams[..., 0]), models.factors[0]
        column_step.column_step(models, 0, rows, models.weights[:, 0], None, Rule(kind, 1.0, True))
    count_step.count_step(rows, rows, rows, rows, rows)
    ragged.grams(rows, Runs(np.array([3000]), rows.device))


def launch_als_update(dtype):
    for rank in (16, 128):
        models = make_models(1, rank, 4, dtype, "cpu")
        als_update.als_update(models, 0, models.factors[0], models.weights.new_empty(1))


def launch_long_rows(dtype):
    for rank in (16, 32, 64):
        models = make_models(40, rank, 2000, dtype, "cpu")
        als_update.als_update(models, 0, models.factors[0], models.weights.new_empty(40))


def launch_by_rows(dtype):
    for rank in (7, 64):
        models = make_models(1, rank, 4, dtype, "cpu")
        own, (rows, *_), gain = Factor.of(models.factors[0]), models.factors, models.weights[:, 0]
        als_update.by_rows(models, 0, rows, gain, None, True)
        nmf_update.least_squares(own, own, rows, 1.0, FactorUpdate(0, 0, 1, 2), models.grams)
        row_step.row_step(models.grams, rows.mT, rows.mT, nonnegative=True, relaxation=1, damping=0)
    core_step.core_step(rows, rows, [None] * 3)


def launch_row_grams(dtype):
    for rank, shape in [
        (7, (4, 4, 4)),
        (16, (4, 4, 4)),
        (24, (4, 4, 4)),
        (20, (4, 4)),
        (64, (4, 4, 4)),
    ]:
        marks = marks_of(torch.ones(shape), Observed(None), 0, [])
        factors = [torch.ones(1, rank, 4, dtype=dtype)] * len(shape)
        row_grams.row_grams(marks, factors, torch.ones(3, 1, rank, rank).double(), 0)


def launch_fold_update(dtype):
    rank = max(r for r in range(99) if fold_update.applies(r, 16, torch.device("cpu")))
    models, ones = make_models(1, rank, 4, dtype, "cpu"), torch.ones(1, 16)
    for nonnegative in (False, True):
        blocks = Blocks([ones], ones, ones, ones, ones)
        fold_update.fold_update(models, blocks, 0, models.factors[0], ones, nonnegative)


def launch_beta_divergence(dtype):
    x = torch.ones(8, 8, dtype=dtype)
    for rank, axis, beta, observed in [
        (32, 0, 1, None),
        (96, 1, 1, None),
        (144, 0, 1, None),
        (64, 1, 0.5, Observed(None)),
    ]:
        factors, loss = [torch.ones(1, rank, 8, dtype=dtype)] * 2, Divergence(beta, 1.0)
        beta_divergence.gradient_parts(x, factors, axis, loss, "highest", observed)
    beta_divergence.divergence(x, factors, loss, observed)


def launch_spmm(dtype):
    places = torch.zeros(10**5, dtype=torch.int32)
    x = SparseMatrix(places, places, places.to(dtype), (1, 1))
    for rank, term in [(20, "plain"), (20, "loss"), (64, "quotient"), (256, "quotient")]:
        spmm.spmm(x, *torch.ones(2, 1, rank, 1, dtype=dtype), term)


def launch_nmf_update(dtype):
    for rank, size, passes in [(56, 10**4, 3), (100, 10**4, 3), (20, 4, 0)]:
        own, rule = Factor.of(torch.ones(1, rank, size, dtype=dtype)), FactorUpdate(0, 0, 1, passes)
        nmf_update.least_squares(own, own, own.units, 1.0, rule)
    nmf_update.rescale(own.values, own.values[None], own.values[None], rule)
    if dtype == torch.float32:
        moving = MovingFactor(own.values, own.values.bfloat16(), *own[2:])
        nmf_update.move(moving, own.gram, own.units, 1.0, rule._replace(passes=3))


def launch_nmf_update_in_blocks(dtype):
    for size in (8, 40_000):  # the shortest tile and the tallest
        own = Factor.of(torch.ones(1, 200, size, dtype=dtype))
        nmf_update.least_squares(own, own, own.units, 1.0, FactorUpdate(0, 0, 1, passes=2))


def launch_small_gemm(dtype):
    packed, padded = torch.ones(9, 31, 31, dtype=dtype), torch.ones(2, 9, 8, 9, dtype=dtype)
    for a, b in [(packed, packed), (padded[:, :1, :, :8].mH, padded[0, 0, :, :4])]:
        c = torch.ones(*a.shape[:-1], b.shape[-1], dtype=dtype)
        layouts = map(Layout.of, (a, b, c))
        small_gemm.prepare(*layouts, dtype, c.device)(
            a, b, c, 1, a[..., 0, 0] if b.ndim == 2 else 0
        )


def launch_elimination(dtype):
    small, large = torch.ones(2, 9, 5, 5, dtype=dtype), torch.ones(9, 19, 19, dtype=dtype)
    small_linalg.run_once("solve", small[:, :1].mH, small[0, :, :, :2])
    for job, a in [("slogdet", large), ("inv", large[:, :9, :9]), ("cholesky", small)]:
        small_linalg.run_once(job, a)


def launch_jacobi(dtype):
    small_linalg.run_once("eigh", torch.ones(9, 32, 32, dtype=dtype))
    small_linalg.run_once("svd", torch.ones(9, 5, 19, dtype=dtype))


def launch_gemv_and_ger(dtype):
    start = torch.ones(1, dtype=dtype)
    for shape in [(256, 256), (10**6, 32), (32, 10**6), (16385, 16385)]:
        for layout in (contiguous(shape), contiguous(shape).transposed):
            gemv.prepare(layout, "tanh", dtype, start.device)(start, start, start, start)
        ger.prepare(layout, dtype, start.device)(start, start, start, 1)


def launch_layers(dtype, batch=5, form=None):
    case = test_layer_ops.network((4, 3, 2), ("tanh", "softmax"), batch)
    test_layer_ops.trained(case, dtype, "cpu", form=form)


def launch_sparse_layers(dtype):
    launch_layers(dtype, form=test_layer_ops.thinned)


def launch_online_layers(dtype):
    launch_layers(dtype, batch=1)


def launch_mbp(dtype):
    for features in (5, 2000):
        shape = test_mbp_ops.Shape((features, 8, 1), (True, False), False, False)
        test_mbp_ops.run(shape, test_mbp_ops.patterns(shape, 9, dtype), None, 1)


def launch_kron_matmul(dtype):
    x = torch.ones(1, dtype=dtype)
    given = (50, 50) if dtype == torch.float32 else (50, 30)  # to fit the least shared memory
    for count, transposed in [(1, True), (1000, False)]:
        kron_matmul.prepare(count, given, (38, 38), transposed, dtype, x.device)(x, x, x, x, x)
    kron_layer.prepare((), (*given, *given), (21, 20, 20, 21), dtype, x.device)(*[x] * 7)


def launch_perturb(dtype):
    weight, key = torch.ones(64, 64, dtype=dtype), torch.zeros(1, dtype=torch.int32)
    own, noise = torch.ones(2, 1, 8192, dtype=dtype), Noise(key, weight.view(-1), range(1))
    perturb.spread(weight[0], noise, "tanh")
    perturb.correlate(weight[:1], 128, noise)
    perturb.through(own[0, 0], noise._replace(sigma=weight[0, 0]), "relu", weight, weight[0])
    perturb.product(own, weight, 1, noise, own[..., :64], "relu")


def launch_distances(dtype):
    for features in (64, 784):
        x = distances.prepare(torch.ones(20_000, features, dtype=dtype), "highest")
        y, ones = x[:128], torch.ones(128, 32, dtype=dtype)
        function = test_distance_ops.function_for("rbf", y)
        distances.nearest(x, x)  # which is large enough to be screened
        distances.closer(x, torch.arange(8), x.norms)
        distances.pairwise(x, y, function)
        distances.combine(x, y, function, ones)
    short = distances.prepare(torch.ones(9, 16, dtype=dtype), "highest")
    distances.nearest(short, short)
    duals, sets = test_distance_ops.duals_for(1, 32, "cpu"), torch.arange(32)[None]
    smo.update_gradients(duals, ones, sets, duals.beta)


def launch_smo_and_online_map(dtype):
    duals, ones = test_distance_ops.duals_for(1, 32, "cpu"), torch.ones(128, 32, dtype=dtype)
    smo.solve_sets(duals, torch.arange(32)[None], SetMatrices(ones), 1.0, 1)
    online_map(ones, ones, ones, ones)


def launch_clusters(dtype):
    x = torch.ones(9, 16, dtype=dtype)
    for values in (x[:, :4], x):
        points = Points(values, x[:, 0], "highest")
        distances.nearest(points, points)
    sparse = SparseRows.from_dense(x.double())
    for rows in (x, sparse):
        ClusterSums(Points(rows, x[:, 0], "highest"), None, 2).assign(
            torch.zeros(9, dtype=torch.int32)
        )
    squared_errors(x, x, torch.zeros(9, dtype=torch.int32))
    sparse_dots(sparse, sparse.transposed)


def sparse_entries(dtype, index, spec):
    """The modules of the sparse product, whose launches would depend on results."""
    kernels = kernels_for(dtype, index, index, spec)
    entries = [kernels.compare, kernels.measure, compaction_for(dtype, index, spec)[0]]
    for step in (kernels.symbolic, kernels.numeric, kernels.joining):
        entries += [step.tally, step.long.entry, step.short.entry]
    if not dtype.is_complex:
        selecting = kernels_for(dtype, index, index, spec, selecting=True).numeric
        entries += [selecting.long.entry, selecting.short.entry]
    targets = {
        "A": (1, 1, 1),
        "B": (1, 1, 1),
        "C": (1, 1, 1),
        "DENSE": (1, 1, 1),
        "BLOCKS": (3, 2, 5),
    }
    return entries + [
        scatter_for(name, dtype, index, block, spec)[1] for name, block in targets.items()
    ]


def _in(dtypes, *launches):
    return [(launch, dtype) for launch in launches for dtype in dtypes]


PORTABLE = [
    *_in([torch.float64], launch_small_solves, launch_fold_update),
    *_in([torch.float32], launch_online_layers),
    *_in(DTYPES, launch_als_update, launch_by_rows, launch_nmf_update, launch_sparse_mttkrp),
    *_in(DTYPES, launch_nmf_update_in_blocks),
    *_in(DTYPES, launch_spmm, launch_gemv_and_ger, launch_kron_matmul, launch_smo_and_online_map),
    *_in([torch.float32, torch.complex128], launch_elimination),
    *_in(DTYPES, launch_jacobi, launch_other_models, launch_clusters),
    *_in(
        [*DTYPES, torch.complex64, torch.complex128, torch.half, torch.bfloat16], launch_small_gemm
    ),
]
NVIDIA_ONLY = [
    *_in([torch.float32], launch_coarse_ttm, launch_bounded_ttm, launch_layers),
    *_in([torch.float32], launch_sparse_layers),
    *_in(DTYPES, launch_ttm, launch_ttv, launch_gram, launch_residual, launch_masked),
    *_in(DTYPES, launch_row_grams, launch_beta_divergence, launch_mbp, launch_long_rows),
    *_in(DTYPES, launch_perturb, launch_distances),
]
