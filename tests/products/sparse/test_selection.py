"""`mask`, `top_k` and `threshold`."""

from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from tests.sparse import assert_is_selected, on, random_csr, shuffled, with_integers
from warpfit.ops.dispatch import forcing
from warpfit.runtime import device as devices

A = with_integers(random_csr((60, 40), 400, skew=2), 0, most=3)
B = with_integers(random_csr((40, 90), 600, skew=2), 1, most=3)
MASK = random_csr((60, 90), 1500, skew=2)
CUTS = [
    {"mask": mask, "top_k": top_k, "threshold": threshold}
    for mask, top_k, threshold in product([MASK, None], [3, None], [1, None])
][:-1]


def given(cut):
    return "-".join(name for name, value in cut.items() if value is not None)


every_cut = pytest.mark.parametrize("cut", CUTS, ids=given)


@every_cut
@pytest.mark.also_emulated
def test_alone_and_together(cut, device):
    assert_is_selected(wf.spgemm(A, B, **cut, device=device), A, B, **cut)


@every_cut
@pytest.mark.also_emulated
def test_within_a_small_budget(cut, device):
    a = sp.vstack([A, sp.csr_array((300, 40)), A], "csr")
    if cut["mask"] is not None:
        cut = cut | {"mask": sp.vstack([MASK, sp.csr_array((330, 90)), MASK[:30]], "csr")}
    budget = "20kB" if devices.spec_of(torch.device(device)) else "1MB"
    assert_is_selected(wf.spgemm(a, B, **cut, device=device, max_memory=budget), a, B, **cut)
    with pytest.raises(MemoryError, match="needs at least"):
        wf.spgemm(a, B, **cut, device=device, max_memory=1000)


@every_cut
def test_unsorted_and_repeated_entries(cut, device):
    mixed = cut | {"mask": cut["mask"] if cut["mask"] is None else shuffled(MASK)}
    assert_is_selected(wf.spgemm(shuffled(A), shuffled(B), **mixed, device=device), A, B, **cut)


@every_cut
def test_a_very_wide_operand(cut, device):
    def widened(x):
        return sp.csr_array(
            (x.data, x.indices.astype(np.int64) << 40, x.indptr), (x.shape[0], 1 << 50)
        )

    wide = cut | {"mask": cut["mask"] if cut["mask"] is None else widened(MASK)}
    c = wf.spgemm(A, widened(B), **wide, device=device)
    assert_is_selected(sp.csr_array((c.data, c.indices >> 40, c.indptr), MASK.shape), A, B, **cut)


@pytest.mark.parametrize("budget", [None, "10MB"])
def test_a_result_of_many_chunks(budget, device):
    a = with_integers(random_csr((1500, 1500), 30_000), 0)
    assert_is_selected(
        wf.spgemm(a, a, threshold=-5, device=device, max_memory=budget), a, a, threshold=-5
    )


def test_masks_of_any_kind(device):
    masks = [MASK.tocoo(), MASK.tocsc(), MASK != 0, 1j * MASK, MASK.tolil(), sp.csr_matrix(MASK)]
    masks += [on(device, MASK, torch.int64).requires_grad_(), on(device, MASK).to_sparse_coo()]
    for mask in masks:
        assert_is_selected(wf.spgemm(on(device, A), B, mask=mask), A, B, MASK)
    a = with_integers(random_csr((50, 50), 500), 0, np.complex64) * (2 + 1j)
    assert_is_selected(wf.spgemm(a, a, mask=a, device=device), a, a, a)


def test_a_mask_s_stored_zeros_count_and_its_unreached_places_stay_empty(device):
    a, b = sp.csr_array([[1.0, 1.0]]), sp.csr_array([[1.0, 2, 0, 5], [-1, 2, 0, 5]])
    mask = sp.csr_array(([1, 0, 1], [0, 1, 2], [0, 3]), (1, 4))
    c = wf.spgemm(a, b, mask=mask, device=device)
    assert (c.indices.tolist(), c.data.tolist()) == ([0, 1], [0, 4])
    assert wf.spgemm(a, b, mask=mask != 0, device=device).indices.tolist() == [0]


@pytest.mark.parametrize(
    "cut", [{"mask": sp.csr_array(MASK.shape)}, {"threshold": np.inf}], ids=given
)
@pytest.mark.parametrize("top_k", [None, 2])
def test_nothing_is_kept(cut, top_k, device):
    c = wf.spgemm(A, B, **cut, top_k=top_k, device=device)
    assert (c.shape, c.nnz) == (MASK.shape, 0)
    c.check_format(full_check=True)


ROW = [-2, np.nan, 5, -0.0, np.inf, 0.0, 5, -np.inf, -np.nan, -1]


@pytest.mark.parametrize(
    ("cut", "columns"),
    [
        ({"top_k": 1}, [1]),
        ({"top_k": 3}, [1, 4, 8]),
        ({"top_k": 4}, [1, 2, 4, 8]),
        ({"top_k": 6}, [1, 2, 3, 4, 6, 8]),
        ({"top_k": 8}, [1, 2, 3, 4, 5, 6, 8, 9]),
        ({"top_k": 11}, range(10)),
        ({"top_k": 10**30}, range(10)),
        ({"threshold": 5}, [1, 4, 8]),
        ({"threshold": -0.0}, [1, 2, 4, 6, 8]),
        ({"threshold": np.inf}, [1, 8]),
        ({"threshold": -np.inf, "top_k": 10}, [0, 1, 2, 3, 4, 5, 6, 8, 9]),
    ],
    ids=str,
)
@pytest.mark.also_emulated
def test_the_order_of_values(cut, columns, device):
    b = sp.csr_array((ROW, np.arange(10, dtype=np.int32), np.int32([0, 10])), (1, 12))
    for path in ("kernel", "reference"):
        with forcing(path):
            c = wf.spgemm(sp.csr_array([[1.0]]), b, **cut, device=device)
        assert c.indices.tolist() == [*columns]
        np.testing.assert_array_equal(c.data, np.take(ROW, columns))


def test_a_threshold_is_compared_in_the_type_of_the_sums(device):
    one, b = sp.csr_array([[1]]), sp.csr_array([[0.1, 0.2]], dtype=np.float32)
    assert wf.spgemm(one, b, threshold=0.1, dtype="float32", device=device).indices.tolist() == [1]
    b = sp.csr_array([[-3, -2, 2**60, 2**60 + 1]])
    for threshold, count in [
        (-2.5, 3),
        (2**60, 1),
        (np.int64(2**60), 1),
        (-np.inf, 4),
        (10**40, 0),
    ]:
        assert wf.spgemm(one, b, threshold=threshold, dtype="int64", device=device).nnz == count


def test_a_malformed_mask(device):
    mask = MASK.copy()
    mask.indices[7] = 90
    for budget in (None, "20kB"):
        with pytest.raises(ValueError, match=r"^mask is malformed.*column 90"):
            wf.spgemm(A, B, mask=mask, device=device, max_memory=budget)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mask": MASK.T}, ValueError, r"mask must have the product's shape, \(60, 90\)"),
        ({"mask": MASK.toarray()}, TypeError, r"pass csr_array\(mask\)"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 2.5}, TypeError, "top_k must be a whole number"),
        ({"threshold": np.nan}, ValueError, "not NaN"),
        ({"threshold": "1"}, TypeError, "threshold must be a real number"),
        ({"top_k": 1, "dtype": "complex64"}, TypeError, "the product is complex"),
        ({"threshold": 0, "dtype": bool}, TypeError, "the product is boolean"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        wf.spgemm(A, B, **options)
