"""Each op against float64: its reference on the CPU, its kernels on a GPU or in the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.helpers import (
    DTYPES,
    INTERPRETED,
    TOLERANCE,
    dense,
    distance,
    einsum_mttkrp,
    normal,
    wide,
)
from warpfit.ops import mttkrp
from warpfit.ops.gram import gram
from warpfit.ops.observed import Observed
from warpfit.ops.residual import residual, tucker_residual
from warpfit.ops.tensor_stats import tensor_stats
from warpfit.ops.ttm import config as ttm_config
from warpfit.ops.ttm import ttm, ttm_around
from warpfit.ops.ttv import ttv
from warpfit.runtime.device import spec_of

# (before, depth, after): either axis contiguous, with loads of 1, 2 and 4, at and past a whole
# tile, and deep enough to be split.
VIEWS = [
    (1, 1, 1),
    (128, 32, 1),
    (129, 33, 1),
    (70, 66, 1),
    (3, 1100, 1),
    (1, 32, 128),
    (3, 37, 45),
    (5, 70, 30),
    (7, 9, 20),
    (2, 1030, 3),
]


def check_ttm(view, columns, dtype, device, precision="highest", tolerance=None, **options):
    x = normal(*view, dtype=dtype, device=device)
    matrix = normal(view[1], columns, dtype=dtype, device=device, seed=1).tanh().T
    for columns_first, layout in ((False, "bca"), (True, "cba")):
        found = ttm(x, matrix, precision, columns_first=columns_first, **options)
        expected = np.einsum(f"bda,cd->{layout}", wide(x), wide(matrix))
        assert distance(found, expected) < (tolerance or TOLERANCE[dtype])


@pytest.fixture(params=["mma", "wgmma"])
def instruction(request, monkeypatch):
    """Hopper runs the older GPUs' code too."""
    if request.param == "wgmma" and spec_of(torch.device("cuda")).capability != 90:
        pytest.skip("needs Hopper")
    plan = ttm_config.plan_float32
    monkeypatch.setattr(
        ttm_config,
        "plan_float32",
        lambda *args: replace(plan(*args), wgmma=request.param == "wgmma"),
    )


@pytest.mark.parametrize("view", VIEWS)
def test_ttm_float64(view, device):
    check_ttm(view, 5, torch.float64, device)


@pytest.mark.parametrize("columns", [16, 17, 33, 65])
def test_ttm_float64_column_tiles(columns, device):
    check_ttm((2, 40, 68), columns, torch.float64, device)


@pytest.mark.gpu
@pytest.mark.parametrize("peak", [None, 6.0])
@pytest.mark.parametrize("view", VIEWS)
def test_ttm_float32(view, peak, instruction):
    check_ttm(view, 5, torch.float32, "cuda", peak=peak)


@pytest.mark.gpu
@pytest.mark.parametrize("peak", [None, 6.0])
@pytest.mark.parametrize("columns", [1, 8, 9, 64, 65, 128, 129])
def test_ttm_float32_column_tiles(columns, peak, instruction):
    for view in ((2, 200, 68), (131, 200, 1)):
        check_ttm(view, columns, torch.float32, "cuda", peak=peak)


@pytest.mark.gpu
@pytest.mark.parametrize("peak", [None, 6.0])
@pytest.mark.parametrize(("precision", "tolerance"), [("high", 1e-5), ("fast", 1e-3)])
def test_ttm_coarser_precisions(precision, tolerance, peak, instruction):
    check_ttm((200, 64, 1), 5, torch.float32, "cuda", precision, tolerance, peak=peak)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-11, 1.0, 1e11])
@pytest.mark.parametrize("offset", [0, 1, 2])
def test_ttm_long_positive_sums_at_any_scale_and_address(scale, offset, instruction):
    buffer = normal(offset + 300 * 4096, dtype=torch.float32, device="cuda").abs() * scale
    x = buffer[offset:].view(300, 4096, 1)
    matrix = normal(8, 4096, dtype=torch.float32, device="cuda").sigmoid()
    for peak in (None, float(x.max())):
        found = ttm(x, matrix, "highest", peak=peak)
        assert distance(found[..., 0], wide(x[..., 0]) @ wide(matrix).T) < 5e-7


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("missing", [None, "mask", "NaN"])
@pytest.mark.parametrize(
    "view", [(1, 9, 2), (40, 9, 1), (30, 300, 30), (5, 129, 64), (3, 70, 37), (400, 5, 12)]
)
def test_ttm_around(view, missing, dtype, device):
    x = normal(*view, dtype=dtype, device=device)
    matrix = normal(5, view[0] * view[2], dtype=dtype, device=device, seed=1).tanh()
    seen = normal(*view, device=device, seed=2) > (-1 if missing else -np.inf)
    expected = np.einsum("bra,cba->cr", wide(x * seen), wide(matrix).reshape(5, *view[::2]))
    observed = missing and Observed(seen if missing == "mask" else None)
    found = ttm_around(x.where(seen, np.nan), matrix, "highest", peak=6.0, observed=observed)
    assert distance(found, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", [*VIEWS, (40, 16, 1), (40, 17, 1), (2, 8, 300), (2, 2100, 1)])
def test_ttv(view, dtype, device):
    partial = normal(3, *view, dtype=dtype, device=device)
    factor = normal(3, view[1], dtype=dtype, device=device)
    expected = np.einsum("cbda,cd->cba", wide(partial), wide(factor))
    assert distance(ttv(partial, factor), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "view", [(1, 1, 1), (600, 64, 1), (33, 65, 1), (1, 70, 600), (9, 5, 7), (40, 32, 9)]
)
@pytest.mark.parametrize("columns", [3, 66])
def test_gram(view, columns, dtype, device):
    x = normal(*view, dtype=dtype, device=device)
    y = normal(view[0], columns, view[2], dtype=dtype, device=device, seed=1)
    expected = np.einsum("bia,bja->ij", wide(x), wide(y))
    assert distance(gram(x, y, "highest"), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (65, 64), (9, 8, 67), (3, 4, 5, 2, 6)])
@pytest.mark.parametrize("rank", [0, 3, 17])
def test_residual(shape, rank, dtype, device):
    x, weights = normal(*shape, dtype=dtype, device=device), normal(rank, device=device)
    factors = [normal(rank, size, dtype=dtype, device=device, seed=size) for size in shape]
    terms = [part for mode, f in enumerate(factors) for part in (wide(f), [9, mode])]
    model = np.einsum(wide(weights), [9], *terms, list(range(len(shape))))
    assert float(residual(x, weights, factors)) == pytest.approx(
        np.sum((wide(x) - model) ** 2), 1e-12
    )


@pytest.mark.parametrize("missing", [None, "mask", "NaN"])
@pytest.mark.parametrize("shape", [(1, 70), (3, 70, 131), (2, 3, 1, 4, 5)])
def test_residual_by_slices(shape, missing, device):
    x, weights = normal(*shape, dtype=torch.float32, device=device), normal(2, device=device)
    factors = [normal(2, size, device=device, seed=mode) for mode, size in enumerate(shape)]
    seen = normal(*shape, seed=1) > (0 if missing else -np.inf)
    terms = np.stack([wide(x) - dense(weights, [f.T for f in factors]), wide(x), 1 + 0 * wide(x)])
    x[~seen] = torch.nan if missing == "NaN" else torch.inf
    observed = missing and Observed(seen.to(device) if missing == "mask" else None)
    for axis in range(len(shape)):
        expected = np.moveaxis(terms**2 * seen.numpy(), axis + 1, 1).reshape(3, shape[axis], -1)
        assert distance(residual(x, weights, factors, observed, axis), expected.sum(2)) < 1e-12


def test_residual_of_a_model_rebuilt_in_float32(device):
    x, weights = (normal(*s, dtype=torch.float32, device=device) for s in [(9, 70, 131), (17,)])
    factors = [normal(17, size, dtype=torch.float32, device=device) for size in x.shape]
    expected = ((wide(x) - dense(weights, [f.T for f in factors])) ** 2).sum()
    assert float(residual(x, weights, factors)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("seed", range(4 if INTERPRETED else 14))
def test_tree_serves_any_schedule_while_factors_change(seed, device, monkeypatch):
    # Without the cost of launches, small tensors get the varied plans of large ones.
    monkeypatch.setattr(mttkrp.config, "_LAUNCH", 0)
    monkeypatch.setattr(mttkrp.config, "plan", mttkrp.config.plan.__wrapped__)
    rng = np.random.default_rng(seed)
    order = 2 + seed % 7
    shape = rng.integers(1, 20 if order < 5 else 5, order)
    x = normal(*shape, device=device)
    factors = [normal(2, size, device=device, seed=m) for m, size in enumerate(shape)]
    schedule = [*range(order), *range(order), *rng.integers(order, size=6).tolist()]
    products = mttkrp.mttkrps(x, factors, schedule, "highest")
    for step, (mode, found) in enumerate(zip(schedule, products, strict=True)):
        assert distance(found.T, einsum_mttkrp(x, [f.T for f in factors], mode)) < 1e-12
        factors[mode].copy_(normal(*factors[mode].shape, seed=100 + step))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by_nan", [False, True])
def test_residual_leaves_out_missing_cells(by_nan, dtype, device):
    x, mask = normal(3, 70, 131, dtype=dtype, device=device), normal(3, 70, 131, seed=1) > 0
    weights, factors = normal(2, device=device), [normal(2, n, device=device) for n in x.shape]
    expected = ((wide(x) - dense(weights, [f.T for f in factors]))[mask] ** 2).sum()
    x[~mask] = torch.nan if by_nan else torch.inf
    found = residual(x, weights, factors, Observed(None if by_nan else mask.to(device)))
    assert float(found) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by_nan", [False, True])
def test_a_tucker_residual_fills_the_missing_cells(by_nan, dtype, device):
    x, mask = normal(3, 70, 131, dtype=dtype, device=device), normal(3, 70, 131, seed=1) > 0
    core, factors = normal(2, 2, 2, device=device), [normal(2, n, device=device) for n in x.shape]
    model = np.einsum("abc,ai,bj,ck->ijk", *map(wide, [core, *factors]))
    expected, filled = np.where(mask, wide(x), model), x.new_empty(x.shape)
    x[~mask] = torch.nan if by_nan else torch.inf
    found = tucker_residual(x, core, factors, Observed(None if by_nan else mask.to(device)), filled)
    assert float(found) == pytest.approx(((expected - model) ** 2).sum(), rel=1e-12)
    assert distance(filled, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [3, 2048, 10_001])
def test_tensor_stats(size, dtype, device):
    x, mask = normal(size, dtype=dtype, device=device), torch.ones(size, dtype=bool, device=device)
    x[-1], x[0], mask[0] = -9, 0, False
    expected = (9, pytest.approx((wide(x) ** 2).sum(), rel=1e-13))
    assert tensor_stats(x, None) == (*expected, False, -9)
    x[0] = torch.nan
    assert (tensor_stats(x, None), tensor_stats(x, mask)) == (
        (*expected, True, -9),
        (*expected, False, -9),
    )
    x[0] = -torch.inf
    assert (tensor_stats(x, None).peak, tensor_stats(x, mask)) == (np.inf, (*expected, False, -9))
    assert tensor_stats(x.abs() + 1, mask).least == x[1:].abs().min() + 1
