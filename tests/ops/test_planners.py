"""Launch plans, for GPUs that are made up."""

import itertools
import math

import numpy as np
import pytest
import torch

from tests.emulator import EMULATED
from tests.helpers import A100, H100, RTX_3060
from warpfit.ops.als_update import config as als_update
from warpfit.ops.beta_divergence import config as beta_divergence
from warpfit.ops.gemv import config as gemv
from warpfit.ops.layers import config as layers
from warpfit.ops.layout import contiguous, merge_batch_axes
from warpfit.ops.mbp import config as mbp
from warpfit.ops.mbp.shape import Shape
from warpfit.ops.mttkrp import config as mttkrp
from warpfit.ops.nmf_update import config as nmf_update
from warpfit.ops.small_gemm import config as small_gemm
from warpfit.ops.small_linalg import config as small_linalg
from warpfit.ops.spmm import config as spmm
from warpfit.ops.staging import staged_bytes
from warpfit.ops.tiling import ceil_div
from warpfit.ops.ttm import config as ttm
from warpfit.ops.ttv import config as ttv

SPECS = pytest.mark.parametrize("spec", [H100, A100, RTX_3060])
MOST_GRID_Y = 65_535


@pytest.mark.parametrize(
    ("shape", "rank", "sweeps", "passes"),
    [
        ((1000,) * 3, 32, 2, 3),
        ((160,) * 4, 16, 3, 4),
        ((1000, 1000), 8, 1, 2),
        ((12,) * 8, 8, 1, 2),
    ],
)
def test_passes_are_shared_across_sweeps(shape, rank, sweeps, passes):
    schedule = tuple(range(len(shape))) * sweeps
    plan = mttkrp.plan(shape, rank, schedule)
    assert len(plan) == passes
    assert sum((one.serves for one in plan), ()) == schedule


@pytest.mark.parametrize("shape", [(256, 3, 3, 256), (3, 2000, 2000), (2000, 2000, 3), (10,) * 8])
def test_short_modes_do_not_blow_up_the_workspace(shape):
    assert mttkrp.workspace(shape, 16, tuple(range(len(shape))) * 2) < math.prod(shape)


@SPECS
def test_plans_fit_the_gpu(spec):
    rng = np.random.default_rng(0)
    for sizes in np.exp(rng.uniform(0, [9, 16, 9, 7], (200, 4))).astype(int).tolist():
        *view, columns = sizes
        plan = ttm.plan_float32(tuple(view), columns, 16, "highest", True, spec)
        assert plan.stages >= 2
        assert plan.shared_memory <= spec.shared_memory
        assert (view[2] if view[2] > 1 else view[1]) % plan.vector == 0
        for tiles in (plan, ttv.plan((columns, *view), 4, spec)):
            assert ceil_div(view[1], tiles.depth * tiles.steps) <= MOST_GRID_Y
        update = als_update.plan(view[0], min(columns, 128), view[1], spec)
        assert min(update.blocks, update.chunks) >= 1
        assert max(update.blocks, update.chunks) <= MOST_GRID_Y


@SPECS
def test_long_sums_with_few_results_are_split(spec):
    plan = ttm.plan_float32((5, 10**7, 1), 8, 16, "highest", True, spec)
    assert ceil_div(10**7, plan.depth * plan.steps) >= spec.multiprocessors


@SPECS
def test_gemv_plans_are_valid_launches(spec):
    rng = np.random.default_rng(0)
    for shape in np.exp(rng.uniform(0, 16, (500, 2))).astype(int).tolist():
        for layout in (contiguous(shape), contiguous(shape).transposed):
            plan = gemv.plan(layout, int(rng.choice([4, 8])), int(rng.choice([0, 8])), spec)
            assert plan.threads % plan.lanes == plan.threads % 32 == 0
            assert 1 <= plan.splits <= MOST_GRID_Y
            assert plan.lines.length % plan.vector == 0


@pytest.mark.parametrize("spec", [RTX_3060, EMULATED[64]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_linalg_plans_fit_the_smallest_gpus(dtype, spec):
    for n, k in itertools.product(range(1, 33), (1, 7, 32)):
        a, columns = contiguous((5, 7, n, n)), small_linalg.columns_at_once(n, k, dtype)
        b, tall = contiguous((5, 7, n, columns)), contiguous((5, 7, max(n, k), n))
        plans = [
            small_linalg.elimination_plan([a, b, b], columns, dtype, 0, spec),
            small_linalg.elimination_plan([a, a], 0, dtype, 0, spec),
            small_linalg.rotation_plan([tall, tall, a], dtype.to_real(), 0, spec),
        ]
        for plan in plans:  # each operand has a list of its matrices' addresses too
            assert plan.shared_memory + 3 * 8 * plan.group <= spec.shared_memory
            assert plan.team <= spec.warp


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex128])
def test_gemm_plans_fit_the_smallest_gpu(dtype):
    rng = np.random.default_rng(0)
    for m, n, k in [(1, 1, 1), (31, 31, 31), (32, 32, 32), *rng.integers(1, 33, (100, 3)).tolist()]:
        layouts = [contiguous((5, 7, *shape)) for shape in [(m, k), (k, n), (m, n)]]
        plan = small_gemm.plan(*merge_batch_axes(layouts), dtype, 0, RTX_3060)
        assert staged_bytes(plan.operands, plan.group, dtype.itemsize) <= RTX_3060.shared_memory
        assert plan.threads <= 256
        assert all(plan.group * s.lines * s.length % s.copy == 0 for s in plan.operands)


def test_cublas_takes_only_what_it_does_faster():
    def ours(n, dtype, spec):
        return small_gemm.suits_kernel(*[contiguous((9, n, n))] * 3, dtype, spec)

    assert ours(27, torch.float64, H100)
    assert ours(32, torch.float32, H100)
    assert ours(32, torch.float64, RTX_3060)
    assert not ours(28, torch.float64, H100)
    assert not ours(33, torch.float32, H100)


def test_nearby_sizes_share_their_binaries():
    plans = [
        ttm.plan_float32((n * n, n, 1), 32, 16, "highest", True, H100) for n in (500, 640, 1000)
    ]
    assert len({(p.rows, p.columns, p.depth, p.vector, p.stages) for p in plans}) == 1


@SPECS
@pytest.mark.parametrize("itemsize", [4, 8])
def test_nmf_plans_fit_the_gpu_and_their_kernels(itemsize, spec):
    rng = np.random.default_rng(0)
    for sizes in np.exp(rng.uniform(0, [17, 12, 7, 5], (400, 4))).astype(int).tolist():
        rows, columns, models, rank = sizes
        if plan := nmf_update.plan((models, rank, rows), itemsize, spec):
            assert plan.shared_memory(itemsize) <= spec.shared_memory
            assert plan.threads <= nmf_update.MOST_THREADS
            assert (plan.blocks - 1) * plan.rows < rows  # an idle block would write no Gram matrix
            assert plan.lanes * plan.span >= rank
        plan = spmm.plan((rows, columns), rows * columns // 30, rank * itemsize, models, spec)
        assert ceil_div(columns, plan.width) <= MOST_GRID_Y
        assert 16 * plan.vectors * plan.width * plan.staged <= spec.shared_memory
        for axis, outputs in np.ndindex(2, 3):
            plan = beta_divergence.plan(
                (rows, columns), axis, (models, rank), outputs, itemsize, 16, spec
            )
            assert plan or rank > 64
            if plan:
                assert plan.shared_memory <= spec.shared_memory
                assert ceil_div(sizes[1 - axis], plan.depth * plan.steps) <= MOST_GRID_Y
                lines, length = (plan.depth, plan.rows) if axis else (plan.rows, plan.depth)
                assert 32 * plan.warps * plan.vector % length == 0
                assert lines % (32 * plan.warps * plan.vector // length) == 0


def sizes(rng, count, most):
    return np.exp(rng.uniform(0, np.log(most), count)).astype(int).tolist()


@SPECS
@pytest.mark.parametrize("itemsize", [4, 8])
def test_every_tile_of_a_training_step_has_a_block(spec, itemsize):
    rng, tilings = np.random.default_rng(0), layers.tilings(itemsize, spec)
    for _ in range(40):
        jobs = tuple(layers.Job(*sizes(rng, 3, 5000)) for _ in range(2))
        softmax = layers.Job(
            sizes(rng, 1, 5000)[0], *sizes(rng, 2, layers.WIDEST_SOFTMAX + 1), 2, True
        )
        plan = layers.plan([jobs, (softmax,)], itemsize, spec)
        assert 1 <= plan.blocks <= spec.multiprocessors
        assert plan.steps_a_launch >= 1
        for job, share in zip((*jobs, softmax), sum(plan.shares, ()), strict=True):
            tiling = tilings[share.tiling]
            assert share.row_tiles == ceil_div(job.rows, tiling.rows)
            assert share.tiles == share.row_tiles * ceil_div(job.columns, tiling.columns)
            assert share.first_block < plan.blocks


@SPECS
@pytest.mark.parametrize("itemsize", [4, 8])
def test_sparse_tiles_cover_their_product_and_fit(spec, itemsize):
    rng = np.random.default_rng(0)
    for _ in range(40):
        (rows, entries), (columns,) = sizes(rng, 2, 10**7), sizes(rng, 1, 2000)
        plan = layers.plan([(layers.Job(rows, columns, 200, 6, False, entries),)], itemsize, spec)
        ((share,),) = plan.shares
        height, width, parts = share.tiling.rows, 1 << share.tiling.log_columns, share.tiling.parts
        assert share.tiles == ceil_div(rows, height) * ceil_div(columns, width)
        assert 4 <= width <= 128 <= height * width
        assert parts * height * (width + 8) * itemsize <= layers.scratch_bytes(spec)
        assert 1 <= plan.steps_a_launch <= max(2**23 // rows, 1)


@SPECS
def test_online_blocks_all_own_a_unit_and_fit(spec):
    rng = np.random.default_rng(0)
    for _ in range(200):
        widths = sizes(rng, rng.integers(2, 6), 3000)
        if plan := layers.online_plan(widths, 2, 2000, 4, spec):
            assert plan.shared <= spec.shared_memory
            assert plan.blocks == max(layer.owners for layer in plan.layers) <= spec.multiprocessors
            for layer, units in zip(plan.layers, widths[1:], strict=True):
                assert (layer.owners - 1) * layer.owned < units <= layer.owners * layer.owned


@SPECS
def test_mbp_blocks_that_wait_are_all_resident(spec):
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = Shape(tuple(sizes(rng, 3, 1000)), (True, False), rng.random() < 0.5, False)
        (patterns,), (networks,) = sizes(rng, 1, 10**6), sizes(rng, 1, 2000)
        plan = mbp.plan(shape, patterns, int(rng.choice([4, 8])), spec)
        blocks, threads, alone = plan.grid(networks, plan.chunks(patterns), spec)
        crowd = 1 if alone else ceil_div(blocks, spec.multiprocessors)
        assert crowd * (plan.shared + 1024) <= spec.shared_memory + 1024
        assert crowd * threads <= 512
        assert not alone or (blocks, plan.chunk_tiles, plan.ways) == (networks, 1, 1)


def test_launches_are_shorter_where_float64_is_slow():
    phases = [(layers.Job(1024, 1024, 1024),)]
    narrow, wide = (layers.plan(phases, itemsize, RTX_3060).steps_a_launch for itemsize in (4, 8))
    assert narrow > 20 * wide
