"""`wf.batched_gemm` and `wf.gemm_strided_batched`."""

import numpy as np
import pytest
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import LAYOUTS, distance, normal, scattered, wide
from warpfit.ops.small_gemm import config, cpu
from warpfit.products import blas, gemm

TOLERANCE = {
    torch.float32: 1e-6,
    torch.float64: 1e-14,
    torch.complex64: 1e-6,
    torch.complex128: 1e-14,
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
}


@pytest.fixture
def own_code(monkeypatch):
    """Our kernel and our loop run even where PyTorch would be chosen."""
    monkeypatch.setattr(config, "LEAST_CPU_BATCH", 1)
    monkeypatch.setattr(config, "_vendor_is_faster", lambda *_: False)
    yield
    gemm._prepare.cache_clear()
    blas._prepare.cache_clear()


def scalars(rng, dtype):
    alpha, beta = rng.choice([1, -0.75]), rng.choice([0, 0, 1, 0.5])
    return (alpha + 0.5j, beta * 1j) if dtype.is_complex and rng.random() < 0.5 else (alpha, beta)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_strides(seed, dtype, device, own_code):
    rng = np.random.default_rng([seed, list(TOLERANCE).index(dtype)])
    m, n, k = (int(rng.choice([rng.integers(1, 33), 2 ** rng.integers(6)])) for _ in range(3))
    batch = rng.integers(1, [[300], [9, 40], [4, 5, 6], [300]][seed % 4]).tolist()
    own = [[size if rng.random() < 0.8 else 1 for size in batch] for _ in range(2)]
    a = scattered((*own[0], m, k), dtype, device, rng)
    b = scattered((*own[1][rng.integers(2) :], k, n), dtype, device, rng)
    a, b = (x.conj() if rng.random() < 0.5 else x for x in (a, b))
    product = wide(a) @ wide(b)
    out = scattered(product.shape, dtype, device, rng)
    alpha, beta = scalars(rng, dtype)
    expected = alpha * product + beta * wide(out)
    if beta == 0:
        out.fill_(torch.nan)
    padding = out._base.isnan().sum() - out.isnan().sum()
    assert wf.batched_gemm(a, b, alpha=alpha, beta=beta, out=out) is out
    assert distance(out, expected) < 2 * TOLERANCE[dtype]
    assert out._base.isnan().sum() == padding


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16])
@pytest.mark.parametrize(("batch", "n"), [((700,), 3), ((4, 5), 6), ((3,), 33)])
def test_each_matrix_has_its_own_scales(batch, n, dtype, device, own_code):
    rng = np.random.default_rng(n)
    a, b = (scattered((*batch, n, n), dtype, device, rng, plain=True) for _ in range(2))
    out = scattered((*batch[::-1], n, n), dtype, device, rng, plain=True).transpose(0, -3)
    alpha = scattered(batch, dtype, device, rng, plain=True)
    beta = rng.standard_normal((batch[-1], 1, 1))
    alpha[0] = beta[1] = 0
    expected = wide(alpha)[..., None, None] * wide(a) @ wide(b) + beta * wide(out)
    a[0] = out[..., 1, :, :] = torch.nan
    wf.batched_gemm(a, b, alpha=alpha, beta=beta, out=out)
    assert distance(out, expected) < 2 * TOLERANCE[dtype]


def test_a_scale_may_be_part_of_the_output(device, own_code):
    a, out = normal(3000, 3, 3, device=device), normal(3000, 3, 3, device=device, seed=1)
    expected = out[0, 0, 0] * a @ a + out[:, :1, 2:] * out
    wf.batched_gemm(a, a, alpha=out[0, 0, 0], beta=out[:, 0, 2], out=out)
    assert distance(out, expected) < 1e-14


def test_scales_must_suit_the_batch():
    a = np.ones((4, 2, 2))
    assert wf.batched_gemm(a, a, alpha=[0, 1, 2, 3])[:, 0, 0].tolist() == [0, 2, 4, 6]
    for alpha in (np.ones(3), np.ones((4, 2, 2)), np.ones((2, 4))):
        with pytest.raises(ValueError, match=r"one number for each matrix.*\(4,\)"):
            wf.batched_gemm(a, a, alpha=alpha)
    with pytest.raises(TypeError, match="alpha must be real"):
        wf.batched_gemm(a, a, alpha=np.full(4, 1j))
    with pytest.raises(ValueError, match="out must be given"):
        wf.batched_gemm(a, a, beta=np.ones(4))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("n", [1, 2, 3, 8, 13, 16, 17, 31, 32, 33])
def test_packed_squares(n, dtype, device, own_code):
    rng = np.random.default_rng(n)
    a, b = (scattered((1001, n, n), dtype, device, rng, plain=True) for _ in range(2))
    found = wf.batched_gemm(a, b)
    assert (found.dtype, found.is_contiguous()) == (dtype, True)
    assert distance(found, wide(a) @ wide(b)) < TOLERANCE[dtype]


@pytest.mark.parametrize("count", [0, 1, 65_535, 65_536, 70_001])
@pytest.mark.parametrize("offset", [0, 1])
def test_last_matrix_is_right(count, offset, device):
    a = normal(offset + 9 * count, dtype=torch.float32, device=device)[offset:].view(count, 3, 3)
    found = wf.batched_gemm(a, a.mT)
    assert found.shape == a.shape
    assert np.allclose(wide(found), wide(a) @ wide(a).mT, atol=1e-5)


def test_more_batch_axes_than_the_kernel_takes(device):
    a, b = normal(2, 1, 3, 1, 2, 4, device=device), normal(4, 1, 5, 4, 3, device=device)
    assert distance(wf.batched_gemm(a, b, alpha=2), 2 * wide(a) @ wide(b)) < 1e-14


@pytest.mark.parametrize("batch", [(), (5,)])
def test_nothing_to_add(batch, device):
    nans, ones = (torch.full((*batch, 2, 2), v, device=device) for v in (torch.nan, 1.0))
    assert torch.equal(wf.batched_gemm(nans, nans, alpha=0, beta=3, out=ones.clone()), 3 * ones)
    empty = ones[..., :0], ones[..., :0, :]
    assert torch.equal(wf.batched_gemm(*empty, beta=3, out=ones.clone()), 3 * ones)
    assert torch.equal(wf.batched_gemm(*empty, out=nans), 0 * ones)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.also_emulated
def test_halves_are_summed_in_float32(dtype, device, own_code):
    a = torch.ones(3, 1, 32, dtype=dtype, device=device)
    a[..., 0], a[..., -1] = 4096, -4096
    assert wf.batched_gemm(a, torch.ones_like(a).mT).flatten().tolist() == [30] * 3


@pytest.mark.parametrize("shape", [(2, 8), (3, 2, 8), (3, 1, 2, 8)])
def test_half_is_scaled_before_it_is_rounded(shape, device):
    a, b = (torch.full(s, 200, dtype=torch.float16, device=device) for s in (shape, (8, 40)))
    assert (wf.batched_gemm(a, b, alpha=0.01) == 3200).all()


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_conjugated_output(batch, device):
    rng = np.random.default_rng(0)
    a, c = (scattered((*batch, 8, 8), torch.complex128, device, rng, plain=True) for _ in range(2))
    expected = 1j * wide(a) @ wide(a) + 2j * wide(c.mH)
    assert distance(wf.batched_gemm(a, a, alpha=1j, beta=2j, out=c.mH), expected) < 1e-14


def test_each_cpu_loop_has_a_cache_file_of_its_own():
    loops = [
        cpu._loop(n, n, n, f"{n} {n} 1 {n} 1 1 0", real)
        for n in (3, 4)
        for real in ("float32", "float64")
    ]
    assert len({loop._cache._cache_file._index_name for loop in loops}) == 4


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_numpy_layouts(layout):
    a, b = wide(normal(5000, 2, 3)), wide(normal(3, 4))
    assert distance(wf.batched_gemm(layout(a), layout(b)), a @ b) < 1e-14
    out = layout(np.ones((5000, 2, 4)))
    if isinstance(out, np.ndarray) and out.flags.writeable:
        assert wf.batched_gemm(a, b, beta=2, out=out) is out
        assert distance(out, a @ b + 2) < 1e-14


def test_kinds_and_types():
    ones = np.ones((1, 1, 32), np.int8) * 2
    found = wf.batched_gemm(ones, ones.mT * 2)
    assert (type(found), found.dtype, found.item()) == (np.ndarray, np.float64, 256)
    assert wf.batched_gemm(torch.ones(2, 2), np.ones((2, 2), "F")).dtype == torch.complex64
    a = xr.DataArray(np.ones((2, 3, 3)), {"element": ["e", "f"]}, ["element", "i", "j"])
    assert wf.batched_gemm(a, np.ones((3, 1))).element.values.tolist() == ["e", "f"]


def test_interleaved_views_of_one_buffer(device, own_code):
    buffer = normal(50, 3, 4, 4, device=device)
    a, b, out = buffer.unbind(1)
    expected = wide(a) @ wide(b)
    assert distance(wf.batched_gemm(a, b, out=out), expected) < 1e-14


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("transa", "nTc")
@pytest.mark.parametrize("transb", "ntC")
def test_blas_form_follows_its_index_formula(transa, transb, dtype, device, own_code):
    rng = np.random.default_rng([ord(transa), ord(transb)])
    m, n, k, batch = 5, 4, 7, 40

    def operand(op, rows, columns, shared=False):
        rows, columns = (rows, columns) if op == "n" else (columns, rows)
        ld = rows + int(rng.integers(3))
        ld2 = 0 if shared else ld * columns + int(rng.integers(3))
        p, i, j = np.ogrid[:batch, :rows, :columns]
        index = i + j * ld + p * ld2
        buffer = scattered((index.max() + 1,), dtype, device, rng, plain=True)
        values = wide(buffer)[index]
        return (buffer, ld, ld2), {"n": values, "t": values.mT, "c": values.mT.conj()}[op], index

    a, left, _ = operand(transa.lower(), m, k, shared=transb == "t")
    b, right, _ = operand(transb.lower(), k, n)
    c, old, index = operand("n", m, n)
    expected = wide(c[0]).copy()
    expected[index] = 2 * left @ right - old
    assert wf.gemm_strided_batched(transa, transb, m, n, k, 2, *a, *b, -1, *c, batch) is c[0]
    assert distance(c[0], expected) < TOLERANCE[dtype]


def call_blas(**changes):
    arguments = {"transa": "n", "transb": "n", "m": 2, "n": 2, "k": 2, "alpha": 1, "beta": 0}
    for name in "abc":
        arguments |= {name: np.arange(12.0), f"ld{name}": 2, f"ld{name}2": 4}
    return wf.gemm_strided_batched(**arguments | {"batch": 3} | changes)


def test_blas_form_on_numpy():
    assert call_blas()[:4].tolist() == [2, 3, 6, 11]


A, FLAT = np.ones((4, 3, 3)), np.ones(16)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: wf.batched_gemm(A, A[:, :2]), ValueError, r"\(\.\.\., k, n\)"),
        (lambda: wf.batched_gemm(A, A[0, 0]), ValueError, r"b has shape \(3,\)"),
        (lambda: wf.batched_gemm(A, A[:2]), ValueError, "do not broadcast"),
        (lambda: wf.batched_gemm(torch.ones(2, 2), None), TypeError, "b must be an array"),
        (lambda: wf.batched_gemm(A, A, beta=1), ValueError, "out must be given"),
        (lambda: wf.batched_gemm(A, A, alpha=1j), TypeError, "alpha must be a real number"),
        (lambda: wf.batched_gemm(A, A.copy(), out=A), ValueError, "out overlaps a"),
        (lambda: wf.batched_gemm(A[0], A[1:3], out=A[2:]), ValueError, "out overlaps b"),
        (lambda: wf.batched_gemm(A, A, out=np.ones((3, 3))), ValueError, "out must have shape"),
        (lambda: wf.batched_gemm(A, A, out=A.astype("f")), TypeError, "out has type float32"),
        (lambda: wf.batched_gemm(A, A, out=A.tolist()), TypeError, "out must be a NumPy"),
        (lambda: wf.batched_gemm(A, A, out=np.broadcast_to(1.0, A.shape)), ValueError, "read-only"),
        (
            lambda: wf.batched_gemm(A, A, out=torch.ones(3, 3).double().expand(4, 3, 3)),
            ValueError,
            "entries of out share memory",
        ),
        (
            lambda: wf.batched_gemm(np.broadcast_to(A, (10**12, 4, 3, 3)), A),
            MemoryError,
            "288.0 TB",
        ),
        (lambda: call_blas(transa="x"), ValueError, "transa must be"),
        (lambda: call_blas(m=-1), ValueError, "m must be at least 0"),
        (lambda: call_blas(m=2.0), TypeError, "m must be a whole number"),
        (lambda: call_blas(ldb=1), ValueError, "ldb must be at least 2"),
        (lambda: call_blas(lda2=-4), ValueError, "lda2 must be at least 0"),
        (lambda: call_blas(lda2=5), ValueError, "a has 12 elements.*need 14"),
        (lambda: call_blas(batch=4, a=FLAT, b=FLAT), ValueError, "c has 12 elements"),
        (lambda: call_blas(ldc2=0), ValueError, "Make ldc2 at least 4"),
        (lambda: call_blas(a=A), ValueError, "a must be a flat buffer"),
        (lambda: call_blas(b=FLAT, c=FLAT[4:]), ValueError, "c overlaps b"),
        (lambda: call_blas(c=None), TypeError, "c must be an array"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert (A == 1).all()


@pytest.mark.gpu
def test_buffers_past_2_to_the_31():
    count = 2**31 // 9 + 1000
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB")
    a = torch.zeros(count, 3, 3, dtype=torch.float16, device="cuda")
    a[-1] = normal(3, 3)
    for b in (a, a[-1], a[:, :, :2]):
        assert (
            distance(wf.batched_gemm(a, b)[-1], wide(a[-1]) @ wide(b[-1] if b.ndim == 3 else b))
            < 1e-3
        )


@pytest.mark.gpu
def test_cupy_in_and_out():
    cupy = pytest.importorskip("cupy")
    a = wide(normal(9, 3, 3))
    found = wf.batched_gemm(cupy.asarray(a).transpose(0, 2, 1), a)
    assert distance(found.get(), a.mT @ a) < 1e-14
    for out in (found, found[::-1]):
        assert wf.batched_gemm(a, a, out=out) is out
        assert distance(out.get(), a @ a) < 1e-14
