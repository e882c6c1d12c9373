"""`wf.linalg` under autograd, `torch.func`, autocast, `torch.compile` and CUDA graphs."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize, vmap

import warpfit as wf
from tests.helpers import normal


def positive(a):
    return a @ a.mH + torch.eye(a.shape[-1], device=a.device)


def of_eigh(library, a):
    values, vectors = library.eigh(a + a.mH)
    return values, (vectors * values.sin()[..., None, :]) @ vectors.mH


def of_svd(library, a):
    u, s, vh = library.svd(a) if library is wf.linalg else library.svd(a, full_matrices=False)
    return s, (u * s.sin()[..., None, :]) @ vh, u.abs()


def of_positive_solve(library, a):
    options = {"assume_a": "pos"} if library is wf.linalg else {}
    return (library.solve(positive(a), a[..., :2], **options),)


# Each gives results that depend on no vector's sign.
FUNCTIONS = {
    "solve": lambda library, a: (library.solve(a, a[..., :1].sin()),),
    "shared solve": lambda library, a: (library.solve(a.reshape(-1, 3, 3)[:1], a.sin()[None]),),
    "positive solve": of_positive_solve,
    "inv": lambda library, a: (library.inv(a),),
    "det": lambda library, a: (library.det(a),),
    "slogdet": lambda library, a: (*library.slogdet(a),),
    "cholesky": lambda library, a: (library.cholesky(positive(a)),),
    "eigh": of_eigh,
    "svd": of_svd,
    "tall svd": lambda library, a: of_svd(library, a[..., :2]),
    "wide svd": lambda library, a: of_svd(library, a[..., :2, :]),
}


def ours(name):
    return lambda a: FUNCTIONS[name](wf.linalg, a)


def theirs(name):
    return lambda a: FUNCTIONS[name](torch.linalg, a)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_follow_differences(name, is_complex):
    a = normal(2, 3, 3) + (1j * normal(2, 3, 3, seed=1) if is_complex else 0)
    assert gradcheck(ours(name), a.requires_grad_(), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours(name), a, fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_agree_with_pytorchs(name, device):
    a = normal(4, 2, 3, 3, device=device)
    assert_close(vmap(ours(name), 1)(a), vmap(theirs(name), 1)(a))
    expected = vmap(jacrev(theirs(name)))(a[:, 0])
    for jacobian in (jacrev, jacfwd):
        assert_close(vmap(jacobian(ours(name)))(a[:, 0]), expected)
    expected = jacrev(jacrev(lambda a: theirs(name)(a)[-1].sum()))(a[0, 0])
    for outer, inner in product((jacfwd, jacrev), repeat=2):
        assert_close(outer(inner(lambda a: ours(name)(a)[-1].sum()))(a[0, 0]), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_ways_to_a_jacobian(name):
    a, change = normal(3, 3), normal(3, 3, seed=1)
    vectorised = torch.autograd.functional.jacobian(ours(name), a, vectorize=True)
    assert_close(vectorised, jacrev(theirs(name))(a))
    assert_close(linearize(ours(name), a)[1](change), jvp(theirs(name), (a,), (change,))[1])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_forward_mode_within_compile():
    def tangent(a):
        return jvp(lambda a: wf.batched_gemm(wf.linalg.inv(a), a.T), (a,), (a.sin(),))[1]

    assert_close(torch.compile(tangent, backend="aot_eager")(normal(3, 3)), tangent(normal(3, 3)))


def test_a_numpy_matrix_keeps_the_gradient_of_a_tensor():
    a, b = 2 * np.eye(3), normal(3).requires_grad_()
    assert torch.autograd.grad(wf.linalg.solve(a, b).sum(), b)[0].tolist() == [0.5] * 3
    assert jacrev(lambda b: wf.linalg.solve(a, b).sum())(b).tolist() == [0.5] * 3
    scaled = wf.batched_gemm(np.stack([a] * 3), a, alpha=b)
    assert torch.autograd.grad(scaled.sum(), b)[0].tolist() == [12] * 3
    found = grad(lambda x: wf.batched_gemm(x, a, alpha=np.full(2, 3.0)).sum())(normal(2, 3, 3))
    assert (found == 6).all()


def test_a_mapped_matrix_broadcasts_against_a_stack(device):
    a, b = normal(4, 3, 3, device=device), normal(5, 3, 2, device=device)
    assert_close(vmap(wf.linalg.solve, (0, None))(a, b), torch.linalg.solve(a[:, None], b[None]))
    assert_close(vmap(wf.linalg.solve)(a, a[:, 0]), torch.linalg.solve(a, a[:, 0, :, None])[..., 0])
    with pytest.raises(torch.linalg.LinAlgError, match="a stack of matrices"):
        vmap(wf.linalg.inv)(a[0])


@pytest.mark.parametrize("n", [1, 3, 5])
def test_a_determinants_gradient_is_its_cofactors_at_any_rank_and_range(n, device):
    a = normal(5, n, n, device=device)
    a[1, 0], a[2], a[3], a[4] = (
        0,
        0,
        1e40 ** (1 / max(n, 2)) * a[3],
        1e-44 ** (1 / max(n, 2)) * a[4],
    )
    # It is linear in each cell, so a cofactor is the determinant with a row from the identity.
    eye = torch.eye(n, dtype=a.dtype, device=device)
    expected = torch.where(eye[:, None, :, None] == 1, eye[:, None], a[:, None, None]).det()
    a = a.float().requires_grad_()
    for found in (*torch.autograd.grad(wf.linalg.det(a).sum(), a), vmap(grad(wf.linalg.det))(a)):
        largest = expected.abs().amax((1, 2), keepdim=True)
        assert ((found - expected).abs() <= 1e-5 * largest).all()


def test_a_singular_determinants_hessian_is_right_or_nan():
    found = hessian(wf.linalg.det)(torch.tensor([1.0, 2, 0]).diag())
    assert [found[0, 0, 2, 2], found[0, 2, 2, 0], found[0, 0, 1, 1]] == [2, -2, 0]
    assert hessian(wf.linalg.det)(torch.arange(5.0).diag()).isnan().all()
    assert gradgradcheck(wf.linalg.det, normal(2, 5, 5).requires_grad_(), fast_mode=True)


def test_equal_values_do_not_spoil_a_loss_of_the_values(device):
    a = torch.eye(3, device=device).requires_grad_()
    for values in (wf.linalg.eigh(a).eigenvalues, wf.linalg.svd(a).S):
        assert torch.equal(*torch.autograd.grad(values.sum(), a), a)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_autocast_changes_nothing(name, device):
    a, found = normal(2, 3, 3, dtype=torch.float32, device=device), []
    a = (positive(a) if name in ("cholesky", "positive solve") else a).requires_grad_()
    function = {
        "cholesky": lambda a: [wf.linalg.cholesky(a)],
        "positive solve": lambda a: [wf.linalg.solve(a, a[0], assume_a="pos")],
        "eigh": wf.linalg.eigh,
    }.get(name, wf.linalg.svd if "svd" in name else ours(name))
    for is_on in (False, True):
        with torch.autocast(device, torch.bfloat16, is_on):
            results = function(a)
            found.append([*results, *torch.autograd.grad(results[-1].sin().sum(), a)])
    assert all(x.dtype == torch.float32 and torch.equal(x, y) for x, y in zip(*found, strict=True))


def pipeline(a, check=True):
    lower = wf.linalg.cholesky(positive(a), check=check)
    x = wf.linalg.solve(wf.linalg.inv(lower, check=check), a[0, 0], check=check)
    values = wf.linalg.eigh(a + a.mT, check=check).eigenvalues + wf.linalg.svd(a, check=check).S
    return x * values + (wf.linalg.det(a) + wf.linalg.slogdet(a).logabsdet)[:, None]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compile_as_one_graph():
    compiled, found = torch.compile(pipeline, fullgraph=True, backend="aot_eager"), []
    for function in (pipeline, compiled):
        value = function(a := normal(5, 3, 3).requires_grad_())
        found.append([value, *torch.autograd.grad(value.sum(), a)])
    assert_close(*found)
    with pytest.raises(torch.linalg.LinAlgError, match="NaN"):
        compiled(torch.nan * a)


@pytest.mark.gpu
def test_graph_capture_with_no_warm_up():
    a, graph = normal(77, 5, 5, device="cuda"), torch.cuda.CUDAGraph()
    positive(a)  # cuBLAS starts up
    with torch.cuda.graph(graph):
        result = pipeline(a, check=False)
        with pytest.raises(ValueError, match="check=False"):
            wf.linalg.inv(a)
    a.mul_(0.5)
    graph.replay()
    assert torch.equal(result, pipeline(a))
