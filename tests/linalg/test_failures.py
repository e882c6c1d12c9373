"""Matrices that fail, and bad arguments."""

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import DTYPES, normal
from tests.matrices import COMPLEX, regular

CALLS = {
    "solve": lambda a, **options: [wf.linalg.solve(a, a.new_ones(a.shape[-1]), **options)],
    "pos": lambda a, **more: [wf.linalg.solve(a, a.new_ones(a.shape[-1]), assume_a="pos", **more)],
    "inv": lambda a, **options: [wf.linalg.inv(a, **options)],
    "cholesky": lambda a, **options: [wf.linalg.cholesky(a, **options)],
    "det": lambda a, **options: [wf.linalg.det(a, **options)],
    "slogdet": wf.linalg.slogdet,
    "eigh": wf.linalg.eigh,
    "svd": wf.linalg.svd,
}


def positive(n, device, dtype=torch.float32):
    a = regular(n, 21, dtype, positive=True)["well conditioned"]
    return torch.from_numpy(a).to(device, dtype).unflatten(0, (3, 7))


def spoiled(a, places, value):
    a = a.clone()
    for place in places:
        a[place] = value
    return a


def assert_only_these_are_nan(found, clean, places):
    for result, expected in zip(found, clean, strict=True):
        for place in places:
            assert result[place].isnan().any()
        assert torch.equal(spoiled(result, places, 0), spoiled(expected, places, 0))


@pytest.mark.parametrize("n", [3, 9, 33])
@pytest.mark.parametrize("name", ["solve", "pos", "inv", "cholesky"])
def test_the_first_bad_matrix_is_named_and_harms_no_other(name, n, device):
    a, places = positive(n, device), [(2, 0), (1, 4)]
    fault = "not positive definite" if name in ("pos", "cholesky") else "singular"
    bad = spoiled(a, places, 1 if fault == "singular" else -1)
    with pytest.raises(np.linalg.LinAlgError, match=rf"^a\[1, 4\] is {fault}"):
        CALLS[name](bad)
    found = CALLS[name](bad, check=False)
    assert_only_these_are_nan(found, CALLS[name](a), places)
    assert found[0][1, 4].isnan().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("n", [3, 9])
@pytest.mark.parametrize("name", CALLS)
def test_a_cell_that_is_not_finite_harms_no_other_matrix(name, n, value, device):
    a = positive(n, device)
    bad = spoiled(a, [(1, 4, 2, 1)], value)
    found = CALLS[name](bad, check=False)
    assert not found[-1][1, 4].isfinite().all() or name in ("solve", "inv")
    for result, clean in zip(found, CALLS[name](a), strict=True):
        assert torch.equal(spoiled(result, [(1, 4)], 0), spoiled(clean, [(1, 4)], 0))
    if name in ("eigh", "svd"):
        assert all(result[1, 4].isnan().all() for result in found)
        with pytest.raises(np.linalg.LinAlgError, match=r"a\[1, 4\] has NaN or infinity"):
            CALLS[name](bad)
    elif value != value:  # NumPy raises nothing either
        assert CALLS[name](bad)[-1][1, 4].isnan().any()


@pytest.mark.also_emulated
@pytest.mark.parametrize("name", ["solve", "cholesky", "svd"])
def test_teams_that_share_a_warp_keep_apart(name, device):
    a, places = positive(9, device), [(0, 1), (2, 6)]
    bad = spoiled(spoiled(a, places[:1], torch.nan), places[1:], torch.inf if name == "svd" else 0)
    assert_only_these_are_nan(CALLS[name](bad, check=False), CALLS[name](a), places)
    with pytest.raises(torch.linalg.LinAlgError, match=r"a\[0, 1\]" if name == "svd" else "2, 6"):
        CALLS[name](bad)


@pytest.mark.parametrize("dtype", DTYPES + COMPLEX)
@pytest.mark.parametrize("n", [3, 9])
def test_repeated_and_empty_rows_and_columns_are_singular(n, dtype, device):
    a = torch.from_numpy(regular(n, 90, dtype)["Gaussian"]).to(device, dtype)
    a[:30, -1], a[30:60, 1], a[60:, :, 1] = a[:30, 0], 0, 0
    assert wf.linalg.inv(a, check=False).isnan().all()
    assert not wf.linalg.det(a).any()
    sign, logarithm = wf.linalg.slogdet(a)
    assert not sign.any()
    assert logarithm.isneginf().all()


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_textbooks_singular_matrices_are_refused(dtype, device):
    rng, kind = np.random.default_rng(0), {"dtype": dtype, "device": device}
    rank_one = rng.integers(1, 50, (99, 2, 1)) * rng.integers(1, 50, (99, 1, 2))
    assert wf.linalg.inv(torch.tensor(rank_one, **kind), check=False).isnan().all()
    with pytest.raises(np.linalg.LinAlgError, match=r"^a is singular$"):
        wf.linalg.inv(torch.arange(1, 10, **kind).view(3, 3))
    eps = torch.finfo(dtype).eps
    for n in (2, 11):
        barely_regular = torch.eye(n, **kind).repeat(99, 1, 1)
        barely_regular[:, :2, :2] = torch.tensor([[1, 1], [1, 1 + eps]], **kind)
        assert (wf.linalg.inv(barely_regular)[:, 1, 1] == 1 / eps).all()


def test_an_imaginary_nan_is_not_taken_for_zero(device):
    a = torch.tensor([[complex(0, torch.nan), 1], [0, 2]], device=device)
    assert wf.linalg.det(a).isnan()


@pytest.mark.parametrize("n", [3, 33])
def test_a_shared_matrix_is_named_by_its_own_index(n, device):
    a, b = spoiled(positive(n, device)[:, :1], [2], 0), normal(4, 1, 5, n, 1, device=device).float()
    with pytest.raises(np.linalg.LinAlgError, match=r"^a\[2, 0\] is singular"):
        wf.linalg.solve(a, b)


ONES = np.ones((4, 3, 3))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: wf.linalg.inv(ONES[:, :2]), np.linalg.LinAlgError, r"\(4, 2, 3\).*\(..., n, n\)"),
        (lambda: wf.linalg.svd(ONES[0, 0]), np.linalg.LinAlgError, r"\(3,\).*\(..., m, n\)"),
        (lambda: wf.linalg.det(2.0), np.linalg.LinAlgError, "a stack of matrices"),
        (lambda: wf.linalg.solve(ONES, ONES[:, 0]), ValueError, r"pass b\[..., None\]"),
        (lambda: wf.linalg.solve(ONES, np.ones(4)), ValueError, r"b must be \(3,\)"),
        (lambda: wf.linalg.solve(ONES, ONES[:2]), ValueError, "do not broadcast"),
        (lambda: wf.linalg.solve(ONES, ONES, assume_a="sym"), ValueError, "'gen' or 'pos'"),
        (lambda: wf.linalg.eigh([["a"]]), TypeError, "array of numbers"),
        (lambda: wf.linalg.inv(torch.eye(2).to_sparse()), TypeError, "is sparse"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
