"""`wf.linalg` beside LAPACK in the same type, on hard matrices."""

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import DTYPES, wide
from tests.matrices import COMPLEX, errors, gaussian, of_any_rank, regular, stacked

# Each size of team, with and without padding rows; and the first size that goes to PyTorch.
SIZES = [1, 2, 3, 6, 9, 16, 21, 32, 33]
CASES = [(n, dtype) for n in SIZES for dtype in DTYPES]
COMPLEX_CASES = [*zip([2, 5, 13, 32], COMPLEX * 2, strict=True)]


@pytest.fixture
def count(request):
    """Of each kind of matrix. The emulator is slow."""
    return 1 if request.node.get_closest_marker("emulated") else 23


@pytest.fixture(autouse=True)
def _few_sizes_on_a_cpu(request, device):
    """Each size compiles a loop, and a CPU has only two kinds: unrolled or not."""
    case = request.node.callspec.params
    is_repeat = case.get("n") in (2, 6, 16, 32) and case.get("dtype") in DTYPES
    if (
        is_repeat
        and case["device"] == "cpu"
        and not request.node.get_closest_marker("also_emulated")
    ):
        pytest.skip("other sizes take the same path")


def assert_as_good_as_lapack(job, kinds, dtype, device):
    a, eps = stacked(kinds, dtype), torch.finfo(dtype).eps
    b = torch.from_numpy(gaussian(np.random.default_rng(0), (*a.shape[:-1], 2), dtype)).to(dtype)
    ours, lapack = (
        errors(wf.linalg, job, a.to(device), b.to(device)),
        errors(torch.linalg, job, a, b),
    )
    for name, found in ours.items():
        limit = 3 * max(lapack[name].max(), eps) * (10 if a.shape[-1] > 32 else 1)
        worst = dict(zip(kinds, found.max(1), strict=True))
        assert not {kind: error / eps for kind, error in worst.items() if not error <= limit}, name


@pytest.mark.parametrize(("n", "dtype"), CASES + COMPLEX_CASES)
@pytest.mark.parametrize("job", ["solve", "solve_positive", "inv", "cholesky"])
def test_elimination(job, n, dtype, count, device):
    kinds = regular(n, count, dtype, positive=job in ("solve_positive", "cholesky"))
    assert_as_good_as_lapack(job, kinds, dtype, device)


@pytest.mark.parametrize(("n", "dtype"), CASES + COMPLEX_CASES)
def test_determinants(n, dtype, count, device):
    kinds = regular(n, count, dtype)
    a = stacked(
        {k: x for k, x in kinds.items() if k not in ("ill conditioned", "one small value")}, dtype
    )
    sign, logarithm = np.linalg.slogdet(wide(a))
    tolerance = 4 * n * torch.finfo(dtype).eps * np.ones(a.shape[:-2])
    tolerance[-1] *= np.linalg.cond(wide(a[-1]))  # the Gaussian ones
    found = wf.linalg.slogdet(a.to(device))
    assert (abs(wide(found.sign) - sign) <= tolerance).all()
    assert (abs(wide(found.logabsdet) - logarithm) <= tolerance * (1 + abs(logarithm))).all()

    det, limits = wide(wf.linalg.det(a.to(device))), torch.finfo(dtype)
    usual = abs(logarithm) < 80
    expected = sign[usual] * np.exp(logarithm[usual])
    assert (abs(det[usual] / expected - 1) <= (tolerance * (1 + abs(logarithm)))[usual]).all()
    assert (det[logarithm < np.log(limits.tiny) - 40] == 0).all()
    assert n > 32 or np.isinf(det[logarithm > np.log(limits.max) + 1]).all()


@pytest.mark.parametrize(("n", "dtype"), [*CASES, (4, torch.complex128)])
def test_eigh(n, dtype, count, device):
    assert_as_good_as_lapack("eigh", of_any_rank(n, n, count, dtype, True), dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [*zip(SIZES, SIZES, strict=True), (1, 5), (7, 1), (32, 3), (4, 19), (31, 18)], ids=str
)
def test_svd(shape, dtype, count, device):
    assert_as_good_as_lapack("svd", of_any_rank(*shape, count, dtype), dtype, device)


@pytest.mark.also_emulated
@pytest.mark.parametrize(
    ("job", "n", "dtype"),
    [
        ("solve", 3, torch.float64),
        ("solve", 13, torch.complex64),
        ("solve_positive", 9, torch.complex128),
        ("inv", 21, torch.float32),
        ("cholesky", 10, torch.float32),
        ("eigh", 7, torch.float32),
        ("svd", 6, torch.float32),
        ("svd", 21, torch.float64),
    ],
)
def test_each_path_through_the_kernels(job, n, dtype, count, device):
    if job in ("eigh", "svd"):
        kinds = of_any_rank(n, n, count, dtype, job == "eigh")
    else:
        kinds = regular(n, count, dtype, positive=job in ("solve_positive", "cholesky"))
    assert_as_good_as_lapack(job, kinds, dtype, device)


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_diagonal_matrix_gives_its_own_numbers(dtype, device):
    values = torch.tensor([3, -1e-9, 3, 0.1, 49], dtype=dtype, device=device)
    a, eye = values.diag().expand(2, 5, 5), torch.eye(5, dtype=dtype, device=device)
    rising, falling = [1, 3, 0, 2, 4], [4, 0, 2, 3, 1]
    found, vectors = wf.linalg.eigh(a)
    assert (found == values[rising]).all()
    assert (vectors == eye[:, rising]).all()
    assert (values.abs()[falling] == wf.linalg.svd(a).S).all()
    assert (wf.linalg.solve(a, values) == 1).all()
    assert wf.linalg.slogdet(eye[falling].expand(2, 5, 5)).logabsdet.tolist() == [0, 0]


@pytest.mark.also_emulated
@pytest.mark.parametrize("n", [4, 12, 36])
def test_a_determinant_may_pass_through_any_range(n, device):
    values = torch.tensor([2.0**126, 2.0 ** (-130 if n <= 32 else -126)]).repeat_interleave(n // 2)
    a = values.diag().flip(0).expand(3, n, n).to(device)
    assert wf.linalg.det(a).tolist() == [2.0 ** (-2 * n if n <= 32 else 0)] * 3
    assert (wf.linalg.solve(a, values.flip(0).to(device)) == 1).all()


@pytest.mark.also_emulated
@pytest.mark.parametrize("n", [2, 12])
def test_columns_may_have_any_scales(n, device):
    scales = torch.tensor([1e30, 1e-30, 1e-20, 1e20] * 3)[:n]
    base = torch.from_numpy(regular(n, 3, torch.float32)["well conditioned"]).float()
    a, b = torch.stack([base * scales, base / scales]).to(device), base.sum(-1, True).to(device)
    x = wf.linalg.solve(a, b)[..., 0].cpu()
    assert (torch.stack([x[0] * scales, x[1] / scales]) - 1).abs().max() < 1e-5
