"""What `spgemm` and its plans take, give and refuse."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from tests.sparse import assert_is_product, in_scipy, on, random_csr, shuffled, with_values

A, B = random_csr((30, 40), 200), random_csr((40, 50), 300)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_scipy_formats(format, kind, device):
    options = {"blocksize": (2, 5)} if format == "bsr" else {}
    a, b = (getattr(sp, f"{format}_{kind}")(x, **options) for x in (A, B))
    c = wf.spgemm(a, b, device=device)
    assert type(c) is getattr(sp, f"csr_{kind}")
    assert_is_product(c, a, b)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "bsc"])
def test_torch_formats(format, device):
    options = {"blocksize": (2, 5)} if format[0] == "b" else {}
    layout = getattr(torch, f"sparse_{format}")
    a, b = (
        torch.tensor(x.toarray(), device=device).to_sparse(layout=layout, **options) for x in (A, B)
    )
    c = wf.spgemm(a, b)
    assert (c.layout, c.device) == (torch.sparse_csr, a.device)
    assert_is_product(c, *(sp.bsr_array(x, **options) if options else x for x in (A, B)))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia"])
def test_cupy_in_and_out(format):
    library = pytest.importorskip("cupyx.scipy.sparse")
    a = getattr(library, f"{format}_matrix")(sp.csr_matrix(A).asformat(format))
    for c in (wf.spgemm(a, B), wf.SpGEMMPlan(a, B)(a, B), wf.spgemm(a, B, device="cpu")):
        assert isinstance(c, library.csr_matrix)
        assert_is_product(c.get(), A, B)


def test_the_result_is_of_the_first_operand_s_kind(device):
    assert isinstance(wf.spgemm(A, on(device, B)), sp.csr_array)
    c = wf.spgemm(on("cpu", A), on("cpu", B, torch.int64), device=device)
    assert (c.device.type, c.col_indices().dtype) == ("cpu", torch.int64)
    assert_is_product(c, A, B)
    assert_is_product(wf.spgemm(A, B, device="auto"), A, B)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("f4", "f4", "f4"),
        ("f4", "f8", "f8"),
        ("i4", "f4", "f8"),
        ("?", "?", "f8"),
        ("c8", "f8", "c16"),
    ],
)
def test_types(first, second, result, device):
    a, b = (3 * A).astype(first), (3 * B).astype(second)
    c = wf.spgemm(a, b, device=device)
    assert c.dtype == result
    assert_is_product(c, a, b)


def test_half_precision_is_summed_in_float32(device):
    a = on(device, sp.csr_array(np.ones((1, 4096), np.float32))).half()
    c = wf.spgemm(a, a.t())
    assert (c.dtype, c.values().tolist()) == (torch.float16, [4096])


def test_small_integers_do_not_overflow(device):
    a = sp.csr_array(np.ones((1, 256), np.int8))
    assert wf.spgemm(a, a.T, device=device).toarray() == 256
    repeated = sp.coo_array((np.ones(200, np.int8), ([0] * 200, [0] * 200)))
    assert wf.spgemm(repeated, repeated, device=device).toarray() == 40_000


@pytest.mark.parametrize("format", ["csr", "coo"])
def test_unsorted_and_repeated_entries_add_up_and_stay_as_they_are(format, device):
    a, b = (shuffled(x).asformat(format) for x in (A, B))
    before = copy.deepcopy((a, b))
    for pair in [(a, B), (A, b), (a, b)]:
        assert_is_product(wf.spgemm(*pair, device=device), A, B)
        assert_is_product(wf.SpGEMMPlan(*pair, device=device)(a, b), A, B)
    for x, old in zip((a, b), before, strict=True):
        np.testing.assert_array_equal(x.data, old.data)


def test_arrays_that_are_read_only_strided_or_conjugated(device):
    a = A.copy()
    a.data, a.indices = a.data[::-1].copy()[::-1], a.indices.astype(">i4")
    a.indptr.flags.writeable = False
    assert_is_product(wf.spgemm(a, B, device=device), A, B)
    b = with_values(B, 0, np.complex128)
    x = on(device, b)
    parts = (
        x.crow_indices(),
        x.col_indices().repeat_interleave(2)[::2],
        torch.tensor(b.data, device=device).conj(),
    )
    assert_is_product(
        wf.spgemm(A, torch.sparse_csr_tensor(*parts, b.shape, check_invariants=False)), A, b.conj()
    )


def test_entries_that_cancel_stay_and_infinities_keep_to_their_place(device):
    a, b = sp.csr_array([[1, 1], [np.inf, 0]]), sp.csr_array([[1.0, 0], [-1, 2]])
    assert wf.spgemm(a, b, device=device).data.tolist() == [0, 2, np.inf]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (sp.csr_array([[1.0, 0]]), sp.csr_array([[0, 0], [1.0, 1]])),
        (sp.csr_array((0, 5)), sp.csr_array((5, 0))),
        (sp.coo_array((5, 0)), sp.csc_array((0, 5))),
        (A, sp.csr_array((40, 7))),
    ],
)
def test_empty_products(a, b, device):
    for c in (wf.spgemm(a, b, device=device), wf.SpGEMMPlan(a, b, device=device)(a, b)):
        assert (c.shape, c.nnz) == ((a.shape[0], b.shape[1]), 0)
        c.check_format(full_check=True)


@pytest.mark.parametrize("width", [2**31 - 1, 2**50])
def test_very_wide_operand(width, device):
    step = width // B.shape[1]
    b = sp.csr_array((B.data, B.indices.astype(np.int64) * step, B.indptr), (40, width))
    for c in (wf.spgemm(A, b, device=device), wf.SpGEMMPlan(A, b, device=device)(A, b)):
        assert c.shape == (30, width)
        assert not (c.indices % step).any()
        assert_is_product(sp.csr_array((c.data, c.indices // step, c.indptr), (30, 50)), A, B)


def test_dense_products(device):
    ones = sp.csr_array(np.ones((600, 600)))
    assert (wf.spgemm(ones, ones, device=device, max_memory="1MB").toarray() == 600).all()


@pytest.mark.parametrize("budget", [None, 100_000, "400kB"])
def test_blocks_of_rows(budget, device):
    a, b = random_csr((30_001, 500), 70_000, skew=2), random_csr((500, 900), 2500, skew=2)
    assert_is_product(wf.spgemm(a, b, device=device, max_memory=budget), a, b)


def test_too_little_memory_says_how_much_is_needed(device):
    with pytest.raises(MemoryError, match="needs at least"):
        wf.spgemm(A, B, device=device, max_memory=100)


def test_a_result_too_large_for_the_host(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**9))
    column = sp.csr_array(np.ones((46_341, 1)))
    with pytest.raises(MemoryError, match=r"34\.4 GB.*2,147,488,281 entries"):
        wf.spgemm(column, column.T)


FAULTS = [
    ("indices", 7, 10**9, "an entry in (column|row) 1000000000"),
    ("indices", 7, -1, "an entry in (column|row) -1"),
    ("indices", -1, 40, "an entry in (column|row) 40"),
    ("indptr", 5, 2**31 - 1, "pointers fall"),
    ("indptr", 5, -(2**31), "pointers fall"),
    ("indptr", 5, 0, "pointers fall"),
    ("indptr", 0, 1, "must run from 0"),
    ("indptr", -1, 10**6, "must run from 0"),
]


@pytest.mark.parametrize(("array", "place", "value", "words"), FAULTS)
@pytest.mark.parametrize("format", ["csr", "csc"])
def test_malformed_matrices(array, place, value, words, format, device):
    good = random_csr((40, 40), 300).asformat(format)
    bad = good.copy()
    getattr(bad, array)[place] = value
    plan = wf.SpGEMMPlan(good, good, device=device)
    for name, pair in [("a", (bad, good)), ("b", (good, bad)), ("a", (bad, bad))]:
        for call in (
            lambda *pair: wf.spgemm(*pair, device=device),
            lambda *pair: wf.SpGEMMPlan(*pair, device=device),
            plan,
        ):
            with pytest.raises(ValueError, match=f"^{name} is malformed.*{words}"):
                call(*pair)
    assert_is_product(wf.spgemm(good, good, device=device), good, good)


@pytest.mark.parametrize("array", ["indptr", "indices", "data"])
def test_arrays_of_the_wrong_length(array):
    bad = A.copy()
    setattr(bad, array, getattr(bad, array)[:-1])
    with pytest.raises(ValueError, match="do not make a 30 x 40 CSR matrix"):
        wf.spgemm(bad, B)


@pytest.mark.parametrize(
    ("a", "options", "error", "words"),
    [
        (A.toarray(), {}, TypeError, r"pass csr_array\(a\)"),
        (torch.eye(40), {}, TypeError, "to_sparse_csr"),
        (B, {}, ValueError, "a has 50 columns, but b has 40 rows"),
        (sp.coo_array(np.ones(40)), {}, ValueError, "must be a matrix"),
        (torch.ones(2, 3, 40).to_sparse(), {}, ValueError, "must be a matrix"),
        (sp.coo_array((2**31, 40)), {}, ValueError, "fewer than"),
        (A, {"device": "gpu"}, ValueError, "device must be"),
        (A, {"max_memory": "much"}, ValueError, "max_memory must be"),
    ],
)
def test_refusals(a, options, error, words):
    with pytest.raises(error, match=words):
        wf.spgemm(a, B, **options)


@pytest.mark.parametrize(
    "index", [torch.int16, torch.uint32, torch.uint64, torch.float32, torch.float64], ids=str
)
def test_tensors_with_indices_of_other_types(index):
    def tensor(x):
        indices = (torch.from_numpy(part).to(index) for part in (x.indptr, x.indices))
        return torch.sparse_csr_tensor(*indices, x.data, x.shape, check_invariants=False)

    a, b = tensor(A), tensor(B)
    assert_is_product(wf.spgemm(a, b), A, B)


@pytest.mark.parametrize(
    ("shape", "entries", "words"),
    [
        ((1, 30, 40), A.nnz, "must be a matrix"),
        ((29, 40), A.nnz, "malformed"),
        (A.shape, 7, "malformed"),
    ],
)
def test_tensors_whose_arrays_do_not_fit_their_shape(shape, entries, words):
    a = torch.sparse_csr_tensor(
        A.indptr, A.indices, A.data[:entries], shape, check_invariants=False
    )
    with pytest.raises(ValueError, match=words):
        wf.spgemm(a, on("cpu", B))


def test_a_plan_takes_other_types_and_formats(device):
    plan = wf.SpGEMMPlan(A, B, device=device)
    for seed, dtype in enumerate([np.float32, np.complex128, np.float64]):
        a, b = with_values(A, seed, dtype), with_values(B, seed, dtype)
        for pair in [(a, b), (a.tocsc(), b.tocoo()), (on(device, a, torch.int64), on(device, b))]:
            assert_is_product(plan(*pair), a, b)


def test_a_plan_refuses_other_patterns(device):
    eye = sp.eye_array(40, format="csr")
    moved_column, moved_row = (
        eye[::-1],
        sp.csr_array((eye.data, eye.indices, [0, 2, *eye.indptr[2:]])),
    )
    plan = wf.SpGEMMPlan(eye, eye, device=device)
    for other in (moved_column, moved_row, random_csr((40, 40), 90)):
        for name, pair in [("a", (other, eye)), ("b", (eye, other)), ("a", (other, other))]:
            with pytest.raises(ValueError, match=f"^{name} has another pattern"):
                plan(*pair)
    with pytest.raises(ValueError, match="b has another pattern"):
        plan(eye, sp.eye_array(40, 41))


def test_a_plan_shares_no_memory_with_its_user(device):
    a, b = on(device, A), on(device, B)
    plan = wf.SpGEMMPlan(a, b)
    for x in (plan(a, b), a, b):
        x.col_indices().fill_(10**9)
        x.crow_indices().fill_(10**9)
    assert_is_product(plan(on(device, A), on(device, B)), A, B)
    copied = pickle.loads(pickle.dumps(plan))
    del plan
    assert_is_product(copied(A, B), A, B)


def test_several_threads_at_once(device):
    x = random_csr((2000, 2000), 30_000)
    plan = wf.SpGEMMPlan(x, x, device=device)

    def work(seed):
        a = with_values(x, seed)
        assert_is_product(plan(a, x) if seed % 2 else wf.spgemm(a, x, device=device), a, x)

    with ThreadPoolExecutor(4) as pool:
        assert len([*pool.map(work, range(4))]) == 4


@pytest.mark.gpu
def test_another_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_is_product(in_scipy(wf.spgemm(on("cuda", A), on("cuda", B))), A, B)
