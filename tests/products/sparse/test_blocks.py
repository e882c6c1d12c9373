"""BSR input."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import warpfit as wf
from tests.sparse import assert_is_product, assert_is_selected, random_csr, shuffled


def of_blocks(pattern, block, dtype=np.float64):
    """With some zeros in its blocks, which are entries."""
    values = np.random.default_rng(0).integers(-3, 4, (pattern.nnz, *block)).astype(dtype)
    shape = tuple(np.multiply(pattern.shape, block))
    return sp.bsr_array((values, pattern.indices, pattern.indptr), shape)


LEFT, RIGHT = random_csr((40, 30), 200, skew=2), random_csr((30, 50), 250, skew=2)


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 2), (2, 2)), ((3, 2), (2, 5)), ((1, 4), (4, 1)), ((9, 1), (1, 17)), ((1, 1), (1, 1))],
)
def test_sizes_of_blocks(left, right, device):
    a, b = of_blocks(LEFT, left), of_blocks(RIGHT, right)
    assert_is_selected(wf.spgemm(a, b, device=device), a.tocsr(), b.tocsr())


@pytest.mark.also_emulated
def test_unsorted_and_repeated_blocks(device):
    a, b = of_blocks(shuffled(LEFT), (3, 2)), of_blocks(shuffled(RIGHT), (2, 5))
    assert_is_selected(wf.spgemm(a, b, device=device), a.tocsr(), b.tocsr())


@pytest.mark.parametrize("dtype", [np.complex64, np.int64, bool])
def test_types(dtype, device):
    a, b = of_blocks(LEFT, (2, 2), dtype), of_blocks(RIGHT, (2, 2), dtype)
    c = wf.spgemm(a, b, dtype=dtype, device=device)
    assert c.dtype == dtype
    assert_is_selected(c, a.tocsr(), b.tocsr())


def test_blocks_that_do_not_fit_and_options_that_need_cells(device):
    a, b = of_blocks(LEFT, (2, 2)), of_blocks(RIGHT, (2, 2))
    other = of_blocks(random_csr((20, 9), 60), (3, 4))
    assert_is_product(wf.spgemm(a, other, device=device), a, other)
    assert_is_product(wf.spgemm(a, b.tocsr(), device=device, max_memory="1MB"), a, b)
    cut = {"mask": of_blocks(random_csr((20, 20), 150), (4, 5)), "top_k": 6}
    assert_is_selected(wf.spgemm(a, b, **cut, device=device), a.tocsr(), b.tocsr(), **cut)


def test_a_plan(device):
    a, b = of_blocks(LEFT, (3, 2)), of_blocks(RIGHT, (2, 5))
    plan = pickle.loads(pickle.dumps(wf.SpGEMMPlan(a, b, device=device)))
    for pair in [(2 * a, b), (a.tocsr(), b), (a.tobsr((1, 2)), b)]:
        assert_is_product(plan(*pair), *pair)
    with pytest.raises(ValueError, match=r"^b has another pattern"):
        plan(a, of_blocks(RIGHT[::-1], (2, 5)))


@pytest.mark.parametrize(
    ("array", "value", "words"),
    [("indices", 30, "block column 30"), ("indptr", 0, "pointers fall")],
)
def test_malformed(array, value, words, device):
    a, b = of_blocks(LEFT.copy(), (2, 2)), of_blocks(RIGHT, (2, 2))
    getattr(a, array)[5] = value
    with pytest.raises(ValueError, match=f"^a is malformed.*{words}"):
        wf.spgemm(a, b, device=device)
