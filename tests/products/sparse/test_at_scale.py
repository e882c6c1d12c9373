"""Real matrices, and products too large for the sanitizer."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from benchmarks.matrices import GENERATED, LARGEST, REAL
from benchmarks.measure import peak_bytes
from benchmarks.sparse import error_by_vectors, size_of
from tests.sparse import assert_is_product, in_scipy, on, random_csr


@pytest.mark.parametrize("name", REAL)
def test_real_matrices(name, data, device):
    a = wf.read(data / f"sparse/{name}.npz")
    assert_is_product(wf.spgemm(a, a, device=device), a, a)


def test_the_triangles_and_neighbours_of_email_enron(data, device):
    a = wf.read(data / "sparse/email-Enron.npz")
    masked, largest = (
        wf.spgemm(a, a, **cut, device=device) for cut in ({"mask": a}, {"top_k": 10})
    )
    assert (masked.nnz, masked.sum() / 6) == (339_522, 727_044)
    assert (largest.nnz, largest.sum()) == (341_111, 2_004_926)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 1_000_000])
@pytest.mark.parametrize("option", ["mask", "top_k", "threshold"])
def test_the_full_product_is_never_held(option, budget):
    a = GENERATED["R-MAT 16, 8 edges"]()
    cut = {option: {"mask": a, "top_k": 10, "threshold": 6}[option]}
    peak, c = peak_bytes(lambda: wf.spgemm(a, a, **cut, max_memory=budget))
    rounding = 3 << 20  # of the result's arrays
    assert peak - size_of(c) <= (budget + rounding if budget else 3 * size_of(a))
    expected = wf.spgemm(in_scipy(a), in_scipy(a), **cut, device="cpu")
    np.testing.assert_array_equal(in_scipy(c).indices, expected.indices)
    np.testing.assert_allclose(in_scipy(c).data, expected.data, atol=1e-11)


def sorted_on_gpu(x):
    """SciPy would take a minute to sort these."""
    pointers, columns, values = (
        torch.tensor(p, device="cuda") for p in (x.indptr, x.indices, x.data)
    )
    order = (torch.repeat_interleave(pointers.diff()).long() * x.shape[1] + columns).argsort()
    return pointers.int(), columns[order].int(), values[order]


@pytest.mark.gpu
@pytest.mark.parametrize("name", GENERATED)
def test_generated_matrices(name):
    a = GENERATED[name]()
    host = in_scipy(a)
    ones = sp.csr_array((np.ones(host.nnz), host.indices, host.indptr), host.shape)
    c = wf.spgemm(a, a)
    pattern, expected = (sorted_on_gpu(x @ x) for x in (ones, host))
    assert c.crow_indices().equal(pattern[0])
    assert c.col_indices().equal(pattern[1])
    assert (c.values() - expected[2]).abs().max() < 1e-14 * expected[2].abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGEST)
def test_2_to_the_31_products(name):
    a = LARGEST[name]()
    c, host = wf.spgemm(a, a), in_scipy(a)
    assert error_by_vectors(c, a) < 1e-13
    for row in [0, a.shape[0] - 1, *np.random.default_rng(0).integers(a.shape[0], size=20)]:
        start, end = c.crow_indices()[row : row + 2].tolist()
        parts = [part[start:end].cpu().numpy() for part in (c.values(), c.col_indices())]
        found = sp.csr_array((*parts, [0, end - start]), (1, a.shape[1]))
        assert_is_product(found, host[[row]], host)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 300_000])
def test_2_to_the_31_entries_get_wide_indices(budget):
    size = 46_341
    column = on("cuda", sp.csr_array(np.ones((size, 1), np.float32)))
    c = wf.spgemm(column, column.t(), max_memory=budget)
    assert c.crow_indices().equal(size * torch.arange(size + 1, device="cuda"))
    assert c.col_indices().view(size, size)[-2:].eq(torch.arange(size, device="cuda")).all()
    assert [*map(float, c.values().aminmax())] == [1, 1]


@pytest.mark.gpu
def test_a_result_too_large_for_the_gpu():
    column = on("cuda", sp.csr_array(np.ones((10**6, 1))))
    with pytest.raises(MemoryError, match="Tried to allocate"):
        wf.spgemm(column, column.t())
    assert wf.spgemm(column.t(), column).values().item() == 10**6


@pytest.mark.gpu
def test_gram_matrix_in_a_small_workspace():
    x = random_csr((50_000, 5000), 12_800_000)
    a, b = on("cuda", x.T.tocsr()), on("cuda", x)
    peak, c = peak_bytes(lambda: wf.spgemm(a, b))
    assert peak < 1.02 * size_of(c)
    expected = b.to_dense().T @ b.to_dense()
    assert (c.to_dense() - expected).norm() < 1e-14 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 500_000])
def test_workspace_of_very_short_rows(budget):
    a = on("cuda", 2 * sp.eye_array(10**7, format="csr"))
    peak, c = peak_bytes(lambda: wf.spgemm(a, a, max_memory=budget))
    rounding = 3 << 21  # of the result's three arrays
    assert peak - size_of(c) <= (budget or size_of(c) // 3) + rounding
    assert c.values().eq(4).all()
    assert c.col_indices().equal(a.col_indices())
