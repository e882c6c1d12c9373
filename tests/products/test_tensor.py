"""`wf.ttm`, `wf.mttkrp` and `wf.khatri_rao`, as users call them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorly as tl
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import DTYPES, LAYOUTS, TOLERANCE, distance, einsum_mttkrp, normal, wide


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", range(2, 9))
def test_every_mode_of_every_order_matches_tensorly(order, dtype, device):
    rng = np.random.default_rng(order)
    shape = rng.integers(2, round(40_000 ** (1 / order)) + 3, order)
    x = normal(*shape, dtype=dtype, device=device).permute(*rng.permutation(order).tolist())
    factors = [normal(n, 5, dtype=dtype, device=device, seed=m) for m, n in enumerate(x.shape)]
    for mode in range(order):
        found = wf.ttm(x, factors[mode].T, mode)
        assert (found.dtype, found.device) == (x.dtype, x.device)
        expected = tl.tenalg.mode_dot(wide(x), wide(factors[mode]).T, mode)
        assert distance(found, expected) < TOLERANCE[dtype]
        expected = tl.tenalg.unfolding_dot_khatri_rao(wide(x), (None, [*map(wide, factors)]), mode)
        assert distance(wf.mttkrp(x, factors, mode), expected) < 2 * TOLERANCE[dtype]
    expected = tl.tenalg.khatri_rao([*map(wide, factors)])
    assert distance(wf.khatri_rao(factors), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_numpy_layouts(layout):
    x, matrix = wide(normal(4, 5, 6)), wide(normal(3, 5))
    found = wf.ttm(layout(x), layout(matrix), -2)
    assert isinstance(found, np.ndarray)
    assert distance(found, np.einsum("ijk,aj->iak", x, matrix)) < 1e-14
    factors = [wide(normal(size, 2)) for size in x.shape]
    found = wf.mttkrp(layout(x), [None, *map(layout, factors[1:])], 0)
    assert distance(found, einsum_mttkrp(x, factors, 0)) < 1e-14


def test_integers_become_float64():
    ones = np.ones((1, 256), np.int8)
    for found in (wf.ttm(ones, ones, 1), wf.mttkrp(ones, [None, ones.T > 0], 0)):
        assert (found.dtype, found.item()) == (np.float64, 256)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.complex128, 1e-14), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)],
)
def test_other_types(dtype, tolerance, device):
    def make(*shape):
        values = normal(*shape, device=device)
        return (values + 1j * values.flip(0) if dtype.is_complex else values).to(dtype)

    x, factors = make(4, 5, 6), [make(size, 3) for size in (4, 5, 6)]
    assert distance(wf.mttkrp(x, factors, 1), einsum_mttkrp(x, factors, 1)) < tolerance
    expected = np.einsum("ijk,ja->iak", wide(x), wide(factors[1]))
    assert distance(wf.ttm(x, factors[1].T, 1), expected) < tolerance


def test_empty_inputs(device):
    x = torch.ones(2, 0, 3, device=device)
    assert torch.equal(wf.ttm(x, x.new_ones(4, 0), 1), x.new_zeros(2, 4, 3))
    assert wf.ttm(x, x.new_ones(4, 2), 0).shape == (4, 0, 3)
    assert torch.equal(wf.mttkrp(x, [x.new_ones(n, 5) for n in x.shape], 0), x.new_zeros(2, 5))


def test_nan_reaches_only_its_own_results(device):
    x = torch.ones(40, 40, device=device)
    x[3, 7] = torch.nan
    assert wf.ttm(x, x.new_ones(2, 40), 1).isnan().any(1).nonzero().tolist() == [[3]]


def test_autocast_changes_nothing(device):
    x = normal(4, 5, 6, dtype=torch.float32, device=device)
    model = wf.cp(x, 1)
    calls = (lambda: wf.ttm(x, x[0], 2), lambda: wf.mttkrp(x, model.factors, 0), model.to_dense)
    for call in calls:
        with torch.autocast(device):
            found = call()
        assert torch.equal(found, call())


@pytest.mark.gpu
def test_first_cuda_work_of_a_thread():
    x = torch.ones(8, 8, device="cuda")
    wf.ttm(x, x, 1)  # leaves memory in the cache, so that the thread allocates none
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(wf.ttm, x, x, 1).result(), 8 * x)


@pytest.mark.gpu
def test_millions_of_new_rows():
    matrix = normal(4_300_000, 2, dtype=torch.float32, device="cuda")
    assert distance(wf.ttm(torch.eye(2, device="cuda"), matrix, 0), matrix) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_mode_longer_than_2_to_the_31(dtype):
    if torch.cuda.mem_get_info()[0] < 7 * 2**31 * dtype.itemsize / 2:
        pytest.skip("needs up to 60 GB")
    x = torch.zeros(1, 2**31 + 64, dtype=dtype, device="cuda")
    x[0, -1] = 3
    matrix = x.new_full((1, 1), 2).requires_grad_()
    product = wf.ttm(x, matrix, 0)
    assert product[0, -2:].tolist() == [0, 6]
    product.backward(x)
    assert matrix.grad.item() == 9
    del x, product
    torch.cuda.empty_cache()


def test_results_do_not_alias_inputs():
    matrix = np.ones((3, 2))
    assert not np.shares_memory(wf.khatri_rao([matrix]), matrix)


def test_labelled_inputs_keep_their_labels():
    x = xr.DataArray(np.ones((2, 3)), {"gene": ["a", "b"], "time": [0, 5, 9]})
    product = wf.ttm(x, np.ones((4, 3)), 1)
    assert (product.dims, list(product.coords)) == (("gene", "time"), ["gene"])
    product = wf.mttkrp(x, [np.ones((2, 5)), None], 1)
    assert (product.dims, product.time.values.tolist()) == (("time", "component"), [0, 5, 9])
    table = x.to_pandas()
    assert wf.ttm(table, np.ones((4, 3)), 1).index.tolist() == ["a", "b"]
    assert wf.khatri_rao([table, table]).columns.tolist() == [0, 5, 9]
    assert isinstance(wf.mttkrp(table, [None, table.T], 0), pd.DataFrame)
    assert wf.khatri_rao([x, x]).dims == x.dims


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients(dtype, device):
    torch.manual_seed(0)
    x, *factors = (
        torch.randn(shape, dtype=dtype).to(device).requires_grad_()
        for shape in [(3, 4, 2), (3, 2), (4, 2), (2, 2)]
    )
    assert torch.autograd.gradcheck(lambda x, f: wf.ttm(x, f.T, 1), (x, factors[1]))
    assert torch.autograd.gradcheck(lambda x, *f: wf.mttkrp(x, f, 1), (x, *factors))
    assert torch.autograd.gradcheck(lambda *f: wf.khatri_rao(f), factors)


X, F = np.ones((2, 3)), np.ones((3, 4))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: wf.ttm(X, F, 1), ValueError, r"matrix must have shape \(new size, 3\)"),
        (lambda: wf.ttm(X, F[0], 1), ValueError, "matrix must be a matrix"),
        (lambda: wf.ttm(X, F.T, 2), ValueError, "mode must be from 0 to 1"),
        (lambda: wf.ttm(X, F.T, 1.0), TypeError, "mode must be a whole number"),
        (lambda: wf.ttm(X, F.T, 1, precision="low"), ValueError, "precision must be"),
        (lambda: wf.ttm(X.astype(str), F.T, 1), TypeError, "x must be an array of numbers"),
        (lambda: wf.ttm(scipy.sparse.csr_array(X), F.T, 1), TypeError, "x is sparse"),
        (lambda: wf.ttm([[1, 2], [3]], F.T, 1), ValueError, "x must be a rectangular"),
        (
            lambda: wf.ttm(torch.ones(2, 3), torch.ones(1, 3, device="meta"), 1),
            ValueError,
            "devices",
        ),
        (lambda: wf.mttkrp(X, [F], 0), ValueError, "one matrix for each of 2 modes"),
        (lambda: wf.mttkrp(X, [F, F], 1), ValueError, r"factors\[0\] must have 2 rows"),
        (lambda: wf.mttkrp(X, None, 1), TypeError, "factors must be a list"),
        (lambda: wf.khatri_rao([X, F]), ValueError, "same number of columns"),
        (lambda: wf.khatri_rao([]), ValueError, "matrices is empty"),
        (lambda: wf.khatri_rao([np.ones((10**5, 1))] * 3), MemoryError, "8,000.0 TB"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.gpu
def test_cupy_in_and_out():
    cupy = pytest.importorskip("cupy")
    x, matrix = wide(normal(4, 5, 6)), wide(normal(3, 5))
    found = wf.ttm(cupy.asarray(x)[::-1], matrix, 1)
    assert isinstance(found, cupy.ndarray)
    assert distance(found.get(), np.einsum("ijk,aj->iak", x[::-1], matrix)) < 1e-14


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_with_no_copy():
    shape = (1300, 1290, 1284)
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    factors = [normal(n, 2, dtype=torch.float32, device="cuda", seed=n) for n in shape]
    x = (factors[0] @ wf.khatri_rao(factors[1:]).T).view(shape)
    torch.cuda.reset_peak_memory_stats()
    grams = [wide(f).T @ wide(f) for f in factors]
    for mode, factor in enumerate(factors):
        others = np.prod(grams, 0) / grams[mode]
        assert distance(wf.mttkrp(x, factors, mode), wide(factor) @ others) < 2e-6
        last = wf.ttm(x, factor.T, mode).movedim(mode, 0)[:, -1, -1]
        assert distance(last, wide(factor).T @ wide(x.movedim(mode, 0)[:, -1, -1])) < 2e-6
    assert wf.cp(x, 2).rel_error < 1e-5
    assert torch.cuda.max_memory_allocated() < 1.05 * x.nbytes
