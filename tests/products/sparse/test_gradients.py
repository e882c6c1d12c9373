"""Gradients of sparse products, against those of dense ones."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from tests.sparse import in_scipy, on, ones_at, random_csr, with_values
from warpfit.ops.dispatch import forcing

A, B, MASK = random_csr((6, 5), 14), random_csr((5, 7), 16), random_csr((6, 7), 25)
CUTS = [{}, {"mask": MASK}, {"top_k": 2}, {"threshold": 0.1}]


def leaves(device, *matrices):
    return [on(device, x).requires_grad_() for x in matrices]


def gradcheck(multiply, a, b, device):
    """By the values, as a user who learns the weights of edges would have them."""

    def values_of_product(*values):
        x, y = (
            torch.sparse_csr_tensor(
                x.indptr, x.indices, v, x.shape, device=device, check_invariants=True
            )
            for x, v in zip((a, b), values, strict=True)
        )
        return multiply(x, y).values()

    inputs = [torch.tensor(x.data, device=device, requires_grad=True) for x in (a, b)]
    return torch.autograd.gradcheck(values_of_product, inputs, nondet_tol=1e-12)


@pytest.mark.parametrize("cut", CUTS, ids=lambda cut: "".join(cut))
def test_gradcheck(cut, device):
    assert gradcheck(partial(wf.spgemm, **cut), A, B, device)


def test_gradcheck_of_a_plan(device):
    assert gradcheck(wf.SpGEMMPlan(A, B, device=device), A, B, device)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_gradcheck_by_the_matrices_themselves(layout, dtype, device):
    pair = with_values(A, 0, dtype), with_values(B, 1, np.complex128)
    inputs = [on(device, x).to_sparse(layout=layout).requires_grad_() for x in pair]
    assert torch.autograd.gradcheck(
        lambda a, b: wf.spgemm(a, b).to_dense(),
        inputs,
        masked=True,
        nondet_tol=1e-12,
        check_batched_grad=False,
    )


def dense_gradients(a, b, c, weights):
    kept = weights * torch.tensor(ones_at(in_scipy(c.detach())).toarray())
    a, b = (torch.tensor(x.toarray()) for x in (a, b))
    return (kept @ b.T) * (a != 0), (a.T @ kept) * (b != 0)


@pytest.mark.parametrize("path", ["kernel", "reference"])
@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.also_emulated
def test_larger_skewed_matrices(top_k, path, device):
    a, b = random_csr((300, 200), 4000, skew=3), random_csr((200, 900), 9000, skew=3)
    x, y = leaves(device, a, b)
    weights = torch.tensor(np.random.default_rng(0).standard_normal((300, 900)))
    with forcing(path):
        c = wf.spgemm(x, y, top_k=top_k)
        found = torch.autograd.grad(c, (x, y), weights.to(device))
    for grad, own, expected in zip(found, (x, y), dense_gradients(a, b, c, weights), strict=True):
        assert grad.crow_indices().equal(own.crow_indices())
        assert grad.col_indices().equal(own.col_indices())
        torch.testing.assert_close(grad.to_dense().cpu(), expected)


@pytest.mark.parametrize("format", ["coo", "csc", "bsr", "bsc"])
def test_other_layouts(format, device):
    a = sp.csr_array(np.kron(random_csr((4, 4), 7).toarray(), [[1, 2], [3, 4]]))
    options = {"blocksize": (2, 2)} if format[0] == "b" else {}
    layout = getattr(torch, f"sparse_{format}")
    x = torch.tensor(a.toarray()).to_sparse(layout=layout, **options).to(device).requires_grad_()
    c = wf.spgemm(x, x)
    (grad,) = torch.autograd.grad(c.values().sum(), x)
    assert grad.layout == layout
    torch.testing.assert_close(grad.to_dense().cpu(), sum(dense_gradients(a, a, c, 1.0)))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
def test_unsorted_and_repeated_entries_get_their_own_gradients(layout, device):
    by_rows = layout != torch.sparse_csc
    values = torch.ones(3, *[1, 1] * (layout == torch.sparse_bsr), device=device)
    indices = [torch.tensor(part, device=device) for part in ([0, 3], [1, 0, 1])]
    x = torch.sparse_compressed_tensor(
        *indices, values, (1, 2) if by_rows else (2, 1), layout=layout, check_invariants=False
    ).requires_grad_()
    other = on(device, sp.csr_array([[10.0], [20.0]]))
    c = wf.spgemm(x, other) if by_rows else wf.spgemm(other.t(), x)
    (grad,) = torch.autograd.grad(c.values().sum(), x)
    assert grad.values().flatten().tolist() == [20, 10, 20]


def test_a_gradient_shares_nothing_with_the_factors(device):
    (x,), b = leaves(device, A), B.copy()
    c = wf.spgemm(x, b)
    b.data *= 10
    (grad,) = torch.autograd.grad(c.values().sum(), x)
    torch.testing.assert_close(grad.to_dense().cpu(), dense_gradients(A, B, c, 1.0)[0])
    grad.zero_()
    assert x.crow_indices().tolist() == A.indptr.tolist()


def test_the_backward_pass_fits_the_budget_of_the_forward_one(device):
    a = random_csr((2000, 2000), 40_000)
    x, y = leaves(device, a, a)
    wf.spgemm(x, y, max_memory="100kB").values().sum().backward()
    rows, _ = a.nonzero()
    np.testing.assert_allclose(y.grad.values().cpu(), a.sum(0)[rows], atol=1e-12)


def test_a_sparse_gradient_on_another_pattern_counts_only_where_entries_were_kept(device):
    x, y = leaves(device, A, B)
    c = wf.spgemm(x, y, top_k=2)
    c.backward(on(device, MASK).to_sparse_coo())
    expected = dense_gradients(A, B, c, torch.tensor(MASK.toarray()))
    torch.testing.assert_close([x.grad.to_dense().cpu(), y.grad.to_dense().cpu()], [*expected])


def test_a_chain_with_a_transpose_and_a_constant(device):
    (p,) = leaves(device, A.astype(np.float32))
    fixed = random_csr((6, 6), 20)
    wf.spgemm(wf.spgemm(p.t(), fixed), p).values().square().sum().backward()
    dense = torch.tensor(A.toarray(), requires_grad=True)
    (dense.T @ torch.tensor(fixed.toarray()) @ dense).square().sum().backward()
    torch.testing.assert_close(p.grad.to_dense().cpu(), (dense.grad * (dense != 0)).float())


def test_very_wide_and_empty_products(device):
    wide = sp.csr_array((B.data, B.indices.astype(np.int64) << 30, B.indptr), (5, 1 << 40))
    x, y = on(device, A).requires_grad_(), on(device, wide, torch.int64).requires_grad_()
    found = torch.autograd.grad(wf.spgemm(x, y).values().sum(), (x, y))
    expected = dense_gradients(A, B, wf.spgemm(on("cpu", A), B), 1.0)
    for grad, dense, own in zip(found, expected, (A, B), strict=True):
        torch.testing.assert_close(grad.values().cpu(), dense[own.nonzero()])
    (grad,) = torch.autograd.grad(wf.spgemm(x, sp.csr_array((5, 3))).values().sum(), x)
    assert grad.values().tolist() == [0] * A.nnz


def test_what_has_no_gradient():
    (y,) = leaves("cpu", B)
    with pytest.raises(TypeError, match=r"Pass a as a sparse tensor, or b\.detach\(\)"):
        wf.spgemm(A, y)
    with torch.no_grad():
        assert isinstance(wf.spgemm(A, y), sp.csr_array)
    assert not wf.spgemm(on("cpu", A), y, dtype=bool).requires_grad
