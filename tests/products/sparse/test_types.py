"""`dtype`, and integers that float64 cannot hold."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from tests.sparse import assert_is_product, assert_is_selected, on, random_csr, with_integers

A, B = random_csr((30, 40), 200), random_csr((40, 50), 300)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("float32", "f4"), (np.float64, "f8"), (torch.complex64, "c8"), (complex, "c16")],
)
def test_floating_types(dtype, name, device):
    c = wf.spgemm(A, B, dtype=dtype, device=device)
    assert c.dtype == name
    assert_is_product(c, A.astype(name), B.astype(name))


@pytest.mark.parametrize("cut", [{}, {"top_k": 2}, {"mask": A @ B > 0}], ids=["all", "top", "mask"])
def test_int64_is_exact(cut, device):
    a, b = (with_integers(x, 0, np.int64, 2**29) for x in (A, B))
    for pair in [(a, b), (a.astype(float), b.astype(np.int32)), (on(device, a), on(device, b))]:
        c = wf.spgemm(*pair, **cut, dtype="int64", device=device)
        assert c.dtype in (np.int64, torch.int64)
        assert_is_selected(c, a, b, **cut)


def test_a_square_that_needs_63_bits(device):
    x = sp.csr_array([[2**31 + 1]])
    assert wf.spgemm(x, x, dtype="int64", device=device).data.tolist() == [(2**31 + 1) ** 2]
    for call in (lambda *pair: wf.spgemm(*pair, device=device), wf.SpGEMMPlan(x, x, device=device)):
        with pytest.warns(RuntimeWarning, match="lost digits.*dtype int64") as warned:
            assert call(x, x).data == float((2**31 + 1) ** 2)
        assert [warning.filename for warning in warned] == [__file__]


@pytest.mark.parametrize(
    ("row", "column"),
    [([2**53, 1], [1, 1]), ([2**53 + 1, -(2**53)], [1, 1]), ([2**62], [2**62])],
    ids=["in a sum", "before they cancel", "past int64"],
)
def test_other_lost_digits(row, column, device):
    with pytest.warns(RuntimeWarning, match="lost digits"):
        wf.spgemm(sp.csr_array([row]), sp.csr_array([column]).T, device=device)


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"threshold": 2**53}], ids=str)
def test_lost_digits_that_change_what_is_kept(cut, device):
    with pytest.warns(RuntimeWarning, match="lost digits"):
        wf.spgemm(sp.csr_array([[1]]), sp.csr_array([[2**53, 2**53 + 1]]), **cut, device=device)


def test_large_integers_far_from_the_limit_take_one_product(monkeypatch):
    a = with_integers(random_csr((2000, 2000), 40_000), 0, np.int64, 10**6)
    monkeypatch.setattr("warpfit.ops.spgemm.multiply", None)  # that of the check
    assert_is_selected(wf.spgemm(a, a, max_memory="100kB"), a, a)


@pytest.mark.filterwarnings("error")
def test_large_integers_that_lose_nothing_or_were_meant_to_round(device):
    exact, odd = sp.csr_array([[2**30]]), sp.csr_array([[2**31 + 1]])
    assert wf.spgemm(exact, exact, device=device).data == 2.0**60
    assert wf.spgemm(odd, odd, dtype=float, device=device).dtype == float
    assert wf.spgemm(odd, odd.astype(float), device=device).dtype == float


def test_overflow_is_refused_where_it_reaches_the_result(device):
    a = sp.csr_array([[2**32, 0], [0, 3]])
    repeated = sp.coo_array(([2**62] * 4, ([0] * 4, [0] * 4)))
    unsigned = sp.csr_array(np.array([[2**63]], np.uint64))
    cancelling = sp.coo_array(([2**62 + 8, -(2**62)], ([0, 0], [0, 0])))
    for pair in [
        (a, a),
        (cancelling, sp.csr_array([[2**60]])),
        (repeated, sp.eye_array(1)),
        (sp.eye_array(1), repeated),
        (unsigned, sp.eye_array(1)),
    ]:
        with pytest.raises(OverflowError, match="dtype='float64'"):
            wf.spgemm(*pair, dtype="int64", device=device)
    mask = sp.csr_array([[0, 0], [0, 1]])
    assert wf.spgemm(a, a, mask=mask, dtype="int64", device=device).data.tolist() == [9]


def test_bool_is_an_or_of_ands(device):
    a = sp.csr_array(([1e-200, -1e-200, 0.0, np.nan], [0, 1, 2, 1], [0, 2, 3, 4]))
    b = sp.csr_array([[1e-200, 0], [1e-200, 2j], [7, 0]])
    c = wf.spgemm(a, b, dtype=bool, device=device)
    assert (c.dtype, c.data.tolist()) == (bool, [True, True, False, True, True])
    many = on(device, sp.csr_array(np.ones((1, 256), bool)))
    assert wf.spgemm(many, many.t(), dtype=torch.bool).values().tolist() == [True]


@pytest.mark.parametrize(
    ("a", "dtype", "error", "words"),
    [
        (A, "int64", ValueError, "needs whole numbers, but a has"),
        (A * np.inf, "int64", ValueError, "needs whole numbers, but a has -?inf"),
        (A, "int32", ValueError, "dtype must be .*'int64', 'bool' or None"),
        (A, "whole", ValueError, "dtype must be"),
        (1j * A, "float64", TypeError, "imaginary"),
    ],
)
def test_refusals(a, dtype, error, words):
    with pytest.raises(error, match=words):
        wf.spgemm(a, B != 0, dtype=dtype)
