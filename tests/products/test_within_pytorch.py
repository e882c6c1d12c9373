"""The matrix products under autograd, torch.compile, CUDA graphs and streams."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import warpfit as wf
from tests.helpers import distance, normal


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(("dtype", "alpha"), [(torch.float64, -2), (torch.complex128, 1 + 2j)])
def test_gemm_gradients(dtype, alpha, device):
    def product(a, b, c):
        return wf.batched_gemm(a, b.mH, alpha=alpha, beta=0.5, out=c.clone())

    inputs = leaves((2, 1, 2, 3), (2, 1, 3), (2, 2, 2, 1), dtype=dtype, device=device)
    assert torch.autograd.gradcheck(product, inputs)
    assert torch.autograd.gradgradcheck(product, inputs)


@pytest.mark.parametrize("activation", [None, "relu", "sigmoid", "tanh"])
@pytest.mark.parametrize("transpose", [False, True])
def test_gemv_gradients(transpose, activation, device):
    def product(a, x, bias):
        return wf.gemv(a, x, transpose=transpose, bias=bias, activation=activation)

    inputs = leaves((4, 3) if transpose else (3, 4), (4,), (3,), device=device)
    assert torch.autograd.gradcheck(product, inputs)
    assert torch.autograd.gradgradcheck(product, inputs)


def test_in_place_forms_have_gradients_too():
    def blas(a, c):
        return wf.gemm_strided_batched("t", "n", 2, 2, 2, 1, a, 2, 4, a, 2, 0, 2, c * 1, 2, 4, 2)

    assert torch.autograd.gradcheck(blas, leaves((8,), (8,)))
    assert torch.autograd.gradcheck(lambda a, x: wf.ger(a * 1, x, x), leaves((3, 3), (3,)))


def test_autograd_notices_an_overwritten_tensor(device):
    (weight,) = leaves((2, 2), device=device)
    a, x = normal(2, 2, device=device), normal(2, device=device)
    for overwrite in (
        lambda t: wf.batched_gemm(a, a, out=t),
        lambda t: wf.gemv(a, x, out=t[0]),
        lambda t: wf.ger(t, x, x),
    ):
        loss = (weight * (saved := a.clone())).sum()
        overwrite(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_registered_ops_keep_pytorchs_rules(device):
    a, b, x = leaves((5, 3, 3), (3, 3), (3,), device=device)
    wf.batched_gemm(a, b), wf.gemv(b, x)
    for op, arguments in [("batched_gemm", (a, b, 2)), ("gemv", (b, x, x, "tanh"))]:
        results = torch.library.opcheck(getattr(torch.ops.warpfit, op).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def pipeline(a, x, out):
    squares = wf.batched_gemm(wf.batched_gemm(a, a.mT, alpha=0.5), a, alpha=a[:, 0, 0])
    wf.batched_gemm(a.detach(), a.detach(), beta=1, out=out)
    return wf.gemv(squares.flatten(1) / 9, x, activation="tanh", bias=out[:, 0, 0].clone())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compile_as_one_graph(device):
    backend = "inductor" if device == "cuda" else "aot_eager"  # on a CPU, Inductor needs a compiler
    compiled = torch.compile(pipeline, fullgraph=True, backend=backend)
    for count in (6, 11):
        results = []
        for function in (pipeline, compiled):
            a, x = leaves((count, 3, 3), (9,), device=device)
            out = torch.ones_like(a)
            value = function(a, x, out)
            results.append([value, out, *torch.autograd.grad(value.sum(), (a, x))])
        assert all(distance(*pair) < 1e-12 for pair in zip(*results, strict=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compile_keeps_the_checks_and_conversions():
    def compiled(call):
        torch.compiler.reset()
        return torch.compile(call, backend="aot_eager")()

    a, x, flat = torch.ones(2, 2), torch.full((2,), 100, dtype=torch.int8), torch.ones(4 * 4096)
    assert compiled(lambda: wf.ger(a.clone(), x, x)).tolist() == [[10001] * 2] * 2
    assert compiled(lambda: wf.gemv(a, [1, 2])).tolist() == [3, 3]
    assert compiled(lambda: wf.batched_gemm(a, [[1], [2]], alpha=2)).tolist() == [[6], [6]]
    sizes = ("n", "n", 2, 2, 2, 1, flat, 2, 4, flat, 2, 4, 0)
    assert (compiled(lambda: wf.gemm_strided_batched(*sizes, flat.clone(), 2, 4, 4096)) == 2).all()
    with pytest.raises(ValueError, match="out must have shape"):
        compiled(lambda: wf.batched_gemm(a, a, out=torch.ones(3, 2, 2)))
    with pytest.raises(TypeError, match="out has type"):
        compiled(lambda: wf.gemv(a, a[0], out=x))


def test_tracers_and_tangents_are_not_passed_by(device):
    a = normal(4096, 2, 2, device=device)
    traced = make_fx(lambda a: wf.batched_gemm(a, a))(torch.ones_like(a))
    assert distance(traced(a), a @ a) < 1e-14
    with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        wf.gemv(forward_ad.make_dual(a[0], a[0]), a[0, 0])


def scaled_product(a, b, alpha, beta, c):
    return wf.batched_gemm(a, b, alpha=alpha, beta=beta, out=c.clone())


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_each_matrixs_scales_have_derivatives(dtype, device):
    inputs = leaves((2, 2, 3), (3, 2), (2,), (2, 1, 1), (2, 2, 2), dtype=dtype, device=device)
    inputs[2].data[0] = inputs[3].data[1] = 0
    assert torch.autograd.gradcheck(scaled_product, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(scaled_product, inputs, fast_mode=True)


def test_gemm_under_torch_func(device):
    a, b, alpha = (normal(*shape, device=device) for shape in [(2, 4, 3), (5, 3, 2), (4,)])

    def transformed(product):
        mapped = torch.func.vmap(product, (1, None, 0))
        second = torch.func.jacfwd(torch.func.jacfwd(lambda a: product(a, a.T, alpha[0]).sin()))
        return mapped(a, b, alpha), *torch.func.jacrev(mapped, (0, 1, 2))(a, b, alpha), second(b[0])

    ours = transformed(lambda a, b, alpha: wf.batched_gemm(a, b, alpha=alpha))
    torch.testing.assert_close(ours, transformed(lambda a, b, alpha: alpha * a @ b))


def test_a_half_is_scaled_before_it_is_rounded_under_autograd_too(device):
    a = torch.full((2, 2, 2), 256.0, dtype=torch.half, device=device).requires_grad_()
    assert (wf.batched_gemm(a, a, alpha=[2**-10, 2**-10]) == 128).all()


def test_autocast_changes_no_type_of_a_product(device):
    (a,) = leaves((4, 3, 3), dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        product = wf.batched_gemm(a.bfloat16(), a, alpha=a[:, 0, 0])
        product.sum().backward()
    assert distance(product, a[:, :1, :1] * a.bfloat16().float() @ a) < 1e-6
    assert a.grad.dtype == product.dtype == torch.float32


def test_first_use_may_be_inside_compile():
    program = """
import torch, warpfit as wf
f = torch.compile(lambda a: wf.gemv(wf.batched_gemm(a, a), a[0]), fullgraph=True, backend="eager")
print(f(torch.ones(2, 2)).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[4.0, 4.0]\n"


@pytest.mark.gpu
def test_graph_capture_with_no_warm_up():
    a, x = normal(77, 5, 5, device="cuda"), normal(25, device="cuda")
    long, out = normal(3, 400_003, device="cuda"), torch.zeros_like(a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = pipeline(a, x, out), wf.gemv(long, long[0]), wf.ger(out[0], x[:5], x[:5])
    a.mul_(0.5)
    graph.replay()
    assert distance(results[0], pipeline(a, x, torch.zeros_like(a))) < 1e-14
    assert distance(results[1], long @ long[0]) < 1e-14
    assert distance(results[2], a[0] @ a[0] + torch.outer(x[:5], x[:5])) < 1e-14


@pytest.mark.gpu
def test_side_stream_is_waited_for():
    a, x = torch.zeros(100, 3, 3, device="cuda"), torch.ones(9, device="cuda")
    pipeline(a, x, a.clone())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on another stream would still see zeros
        a.fill_(1)
        assert wf.gemv(wf.batched_gemm(a, a).flatten(1), x).tolist() == [27] * 100
