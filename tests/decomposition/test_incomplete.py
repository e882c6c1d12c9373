"""CP and Tucker with missing cells, bounds and sparse tensors, alone and together."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import dense_model, distance, einsum_mttkrp, low_rank, wide

LR, NOISY = low_rank(), low_rank(noise=0.05)
MASK = np.random.default_rng(1).random(LR.shape) > 0.2
SPARSE = NOISY * (np.random.default_rng(2).random(LR.shape) < 0.3)


@pytest.fixture(params=["cp", "tucker"])
def fit(request, device):
    """A fixed number of sweeps, unless `tol` is given."""

    def run(x, rank=3, **options):
        sweeps = {} if "tol" in options else {"max_iter": 12, "tol": 0}
        options = sweeps | {"device": device, "random_state": 0} | options
        return getattr(wf, request.param)(x, rank, **options)

    return run


def observed_error(model, x, mask=MASK):
    return distance(dense_model(model)[mask], x[mask])


def test_what_lies_under_a_mask_changes_nothing(fit):
    expected = fit(NOISY, mask=MASK)
    assert expected.rel_error == pytest.approx(observed_error(expected, NOISY))
    hidden = np.ma.array(np.where(MASK, NOISY, 7), mask=~MASK)
    half = MASK | (np.arange(12) < 6)
    for x, mask in [
        *[(np.where(MASK, NOISY, value), MASK) for value in (0, -999, np.nan, np.inf, 1e300)],
        (np.where(MASK, NOISY, np.nan), None),
        (np.where(half, NOISY, np.nan), MASK | ~half),
        (hidden, None),
        (list(hidden), None),
        (np.ma.array(NOISY, mask=~half), torch.tensor(MASK | ~half)),
        (NOISY, np.asfortranarray(MASK, float)),
    ]:
        before = np.array(x, copy=True)
        found = fit(x, mask=mask)
        assert all(map(np.array_equal, found.factors, expected.factors))
        np.testing.assert_array_equal(np.array(x), before)
    assert distance(fit(np.asfortranarray(NOISY), mask=MASK).to_dense(), expected.to_dense()) < 1e-6


@pytest.mark.parametrize(("dtype", "floor"), [("float32", 2e-5), ("float64", 1e-10)])
@pytest.mark.parametrize("scale", [1, 1e-20, 1e20])
def test_missing_cells_are_imputed(scale, dtype, floor, fit):
    model = fit(np.where(MASK, LR * scale, np.nan).astype(dtype), tol=1e-6)
    assert distance(wide(model.to_dense()) / scale, LR) < floor


@pytest.mark.parametrize("seed", range(4))
def test_a_tenth_of_the_amino_acids_is_enough(seed, data):
    x = wf.read(data / "tensors/amino_acids.npz")
    mask = np.random.default_rng(seed).random(x.shape) >= 0.9
    assert observed_error(wf.cp(x, 3, mask=mask, device="cpu"), x, ~mask) < 0.03


def test_wild_values_in_missing_cells_get_a_warning():
    with pytest.warns(UserWarning, match="times as large in the missing cells"):
        wf.cp([[1e-3, 1], [1, np.nan]], 1, init=[[[1e-3], [1]]] * 2)


def test_masks_in_many_slabs(fit, monkeypatch):
    x, mask = low_rank((9, 8, 7, 6), noise=0.1), np.random.default_rng(0).random((9, 8, 7, 6)) < 0.7
    expected = fit(x, mask=mask)
    for module in ("data.operands.masked", "ops.observed", "ops.row_grams.marks"):
        monkeypatch.setattr(f"warpfit.{module}.slab_cells", lambda x: 200)
    for found in (fit(x, mask=mask), fit(np.where(mask, x, np.nan))):
        assert distance(found.to_dense(), expected.to_dense()) < 1e-6


@pytest.mark.parametrize("form", [np.asarray, sp.coo_array])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_slice_with_no_observed_cell(nonnegative, form, fit):
    x = NOISY.copy()
    x[:, [0, 4]] = np.nan
    with pytest.warns(UserWarning, match="along mode 1, x has no observed cell in slice 0, 4"):
        model = fit(form(x), nonnegative=nonnegative)
    assert not model.factors[1][[0, 4]].any()
    assert model.rel_error == pytest.approx(observed_error(model, x, ~np.isnan(x)))
    assert model.rel_error < 0.1


def test_such_a_slice_is_named_by_its_label():
    x = xr.DataArray(NOISY.copy(), {"who": list("abcdefghij")}, ["who", "b", "c"])
    x[2] = np.nan
    with pytest.warns(UserWarning, match="in slice c"):
        wf.cp(x, 2)


@pytest.mark.parametrize("form", [np.asarray, sp.coo_array])
@pytest.mark.parametrize("mask", [None, MASK])
@pytest.mark.parametrize("nonnegative", [False, True, [1], [0, -1]])
def test_history_is_the_error_of_shorter_fits(nonnegative, mask, form, fit):
    x, options = SPARSE - 0.1 * (SPARSE > 0), {"mask": mask, "nonnegative": nonnegative}
    model = fit(form(x), **options)
    observed = np.ones_like(MASK) if mask is None else mask
    assert model.rel_error == pytest.approx(observed_error(model, x, observed))
    assert model.history[2] == pytest.approx(fit(form(x), max_iter=3, **options).rel_error)
    assert (np.diff(model.history) <= 1e-12).all()
    assert bool(model.nonnegative) == bool(nonnegative)
    assert all(model.factors[mode].min() >= 0 for mode in model.nonnegative)
    assert model[0].min() >= 0 or nonnegative is not True
    if form is sp.coo_array:
        assert distance(model.to_dense(), fit(x, **options).to_dense()) < 1e-6


def test_nonnegative_cp_finds_planted_parts(device):
    rng = np.random.default_rng(0)
    factors = [rng.random((n, 5)) * (rng.random((n, 5)) < 0.5) for n in (30, 40, 50)]
    x = dense_model((np.ones(5), factors)).astype("float32")
    model = wf.cp(x, 5, nonnegative=True, n_init=3, random_state=0, device=device)
    assert model.rel_error < 1e-5
    for found, planted in zip(model.factors, factors, strict=True):
        assert (found.T @ (planted / np.linalg.norm(planted, axis=0))).max(0).min() > 0.9999


@pytest.mark.parametrize("share", [1, 0.8])
def test_nonnegative_tucker_fits_planted_parts(share, device):
    rng, ranks = np.random.default_rng(0), (3, 4, 3)
    factors = [rng.random((20, r)) * (rng.random((20, r)) < 0.6) for r in ranks]
    x = dense_model((rng.random(ranks) ** 3, factors))
    options = {"mask": rng.random(x.shape) < share, "max_iter": 80, "tol": 0, "device": device}
    assert distance(wf.tucker(x, ranks, nonnegative=True, **options).to_dense(), x) < 5e-3


def test_nonnegative_fits_of_nearly_nothing(fit):
    two = np.zeros((10, 10, 10))
    two[1, 2, 3], two[4, 5, 6] = 1, 2
    model = fit(two, nonnegative=True, tol=1e-6)
    assert distance(model.to_dense(), two) < 1e-6
    assert not model.to_dense()[0].any()
    x = NOISY.copy()
    x[:, :, 3] = 0
    assert not fit(x, nonnegative=True, max_iter=40).factors[2][3].any()
    negative = fit(-np.abs(NOISY), nonnegative=True, tol=1e-6)
    assert (negative.rel_error, negative.to_dense().any()) == (pytest.approx(1), False)


def scrambled_coo(x):
    """Each entry in two halves, in no order."""
    coo = sp.coo_array(x)
    order = np.random.default_rng(0).permutation(2 * coo.nnz) // 2
    return sp.coo_array((coo.data[order] / 2, tuple(c[order] for c in coo.coords)), x.shape)


def test_sparse_forms(fit, device):
    coo = scrambled_coo(SPARSE)
    in_torch = torch.sparse_coo_tensor(np.stack(coo.coords), coo.data, coo.shape, device=device)
    for x, dense in [
        (coo, SPARSE),
        (in_torch, SPARSE),
        (sp.csc_matrix(SPARSE[0]), SPARSE[0]),
        (torch.tensor(SPARSE[0]).to_sparse_csr(), SPARSE[0]),
        (sp.coo_array(SPARSE.reshape(5, 2, 11, 12) * 1e120), SPARSE.reshape(5, 2, 11, 12) * 1e120),
    ]:
        found, expected = fit(x, 2), fit(dense, 2)
        assert isinstance(found[0], torch.Tensor) == isinstance(x, torch.Tensor)
        assert distance(found.to_dense(), expected.to_dense()) < 1e-6
        assert found.rel_error == pytest.approx(expected.rel_error)
    assert coo.nnz == 2 * np.count_nonzero(SPARSE)
    assert fit(sp.coo_array((3, 4, 5)), 2).rel_error == 0


@pytest.mark.parametrize(
    "options", [{"rank": (None, 3, 3)}, {"rank": (3, None, None)}, {"rel_error": 0.6}]
)
def test_sparse_tucker_by_other_ranks(options, device):
    model = wf.tucker(sp.coo_array(SPARSE), device=device, **options)
    assert model.rel_error == pytest.approx(distance(dense_model(model), SPARSE))
    assert model.rel_error <= options.get(
        "rel_error", 1.001 * wf.tucker(SPARSE, **options).rel_error
    )


@pytest.mark.parametrize("nonnegative", [False, True])
def test_stored_entries_as_the_observed_ones(nonnegative, device):
    x = sp.coo_array((NOISY[MASK] * (NOISY[MASK] > 0.1), MASK.nonzero()), LR.shape)  # with zeros
    options = {"nonnegative": nonnegative, "ridge": 1e-3, "n_init": 2, "random_state": 0}
    found = wf.cp(x, 3, mask="stored", device=device, **options)
    expected = wf.cp(x.toarray(), 3, mask=MASK, device=device, **options)
    assert distance(found.to_dense(), expected.to_dense()) < 1e-6
    assert found.rel_error == pytest.approx(observed_error(found, x.toarray()))
    assert distance(found.transform(x, 2, mask="stored"), found.factors[2]) < 1e-2


def test_a_huge_sparse_tensor(fit):
    rng, shape = np.random.default_rng(0), (15_000, 15_000, 10_000)
    places = [rng.integers(n, size=1_500_000) for n in shape]
    block = np.indices((40, 40, 40)).reshape(3, -1)  # planted: 64,000 entries of 10
    values = np.append(np.ones(1_500_000), np.full(64_000, 10.0)).astype("float32")
    model = fit(sp.coo_array((values, tuple(np.hstack([places, block]))), shape), 2, max_iter=2)
    assert model.rel_error == pytest.approx((1.5 / 7.9) ** 0.5, rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_wordnet_fits_in_a_gigabyte(data):
    code = f"""
import resource, numba, warpfit as wf
cp, read = wf.cp, wf.read
before = resource.getrusage(0).ru_maxrss
model = cp(read({str(data / "tensors/wn18rr.tns.gz")!r}), 16, device="cpu", max_iter=30, tol=0)
print(model.rel_error, resource.getrusage(0).ru_maxrss - before)
"""
    error, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    assert error < 0.99
    assert kilobytes < 10**6


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_public_mttkrp_of_a_sparse_tensor(mode, deterministic, device, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    factors = [np.random.default_rng(n).random((n, 5)) for n in SPARSE.shape]
    for x in (scrambled_coo(SPARSE), torch.tensor(SPARSE, device=device).to_sparse()):
        assert distance(wf.mttkrp(x, factors, mode), einsum_mttkrp(SPARSE, factors, mode)) < 1e-14


@pytest.mark.parametrize("form", [np.asarray, sp.coo_array])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("mode", [0, 1, -1])
def test_transform_solves_each_slice(mode, nonnegative, masked, form, fit, device):
    model = fit(NOISY, nonnegative=nonnegative)
    before = [part.copy() for part in (model[0], *model.factors)]
    new = (low_rank(seed=5, draw="standard_normal") + LR).take([3, 4], mode)
    mask = MASK.take([0, 1], mode) | (not masked)
    found = model.transform(form(np.where(mask, new, np.nan)), mode, device=device)
    assert all(map(np.array_equal, (model[0], *model.factors), before))

    factors = [*model.factors]
    factors[mode] = np.eye(3)
    basis = np.moveaxis(dense_model((model[0], factors)), mode, -1)
    for i, row in enumerate(found):
        system = basis[mask.take(i, mode)], new.take(i, mode)[mask.take(i, mode)]
        expected = (scipy.optimize.nnls if nonnegative else np.linalg.lstsq)(*system)[0]
        np.testing.assert_allclose(row, expected, atol=1e-6)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_transform_along_a_whole_mode_with_missing_cells(nonnegative, device):
    options = {"nonnegative": nonnegative, "max_iter": 60, "tol": 0, "device": device}
    model = wf.tucker(LR.astype("float32"), (3, None, 3), **options)
    core = model.transform(model.to_dense(), 1, mask=MASK, device=device)
    assert core.dtype == "float32"
    assert distance(core, model.core) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"mask": MASK[0]}, ValueError, "mask must have the shape of x"),
        ({"mask": MASK * 0.5}, ValueError, "mask must hold only"),
        ({"mask": "stored"}, ValueError, "for a sparse x"),
        ({"mask": np.zeros_like(MASK)}, ValueError, "no observed cell"),
        ({"x": np.full((3, 3), np.nan)}, ValueError, "no observed cell"),
        ({"x": np.array([[np.nan, 1], [2, -np.inf]])}, ValueError, r"infinity.*\[1, 1\]"),
        ({"x": sp.coo_array([[0, 1], [np.inf, 0]])}, ValueError, r"infinity.*\[1, 0\]"),
        ({"x": sp.coo_array(np.ones(3))}, ValueError, "at least 2 modes"),
        ({"x": sp.coo_array(SPARSE * 1j)}, TypeError, "complex"),
        ({"x": torch.tensor(SPARSE).to_sparse(2)}, TypeError, "sparse along every mode"),
        (
            {"x": torch.sparse_coo_tensor([[0], [5], [0]], [1.0], (2, 2, 2))},
            ValueError,
            "malformed",
        ),
        ({"x": np.where(MASK, 1e-60, np.nan), "dtype": "float32"}, ValueError, "too small"),
        ({"nonnegative": [3]}, ValueError, "each mode in nonnegative"),
        ({"nonnegative": 1}, TypeError, "list of modes"),
    ],
)
def test_refusals(arguments, error, words, fit):
    with pytest.raises(error, match=words):
        fit(**{"x": NOISY, "rank": 1} | arguments)


def test_transform_refuses_another_shape():
    with pytest.raises(ValueError, match=r"new must have shape \(10, n, 12\)"):
        wf.cp(NOISY, 2).transform(NOISY[:, 0], 1)


@pytest.mark.gpu
@pytest.mark.parametrize("method", [wf.cp, wf.tucker])
def test_cupy_in_and_out(method):
    cupy, library = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse")
    options = {"rank": 2, "max_iter": 5, "tol": 0, "random_state": 0}
    expected = method(NOISY[0], mask=MASK[0], **options)
    for x in (cupy.asarray(NOISY[0]), library.csr_matrix(sp.csr_matrix(NOISY[0]))):
        model = method(x, mask=cupy.asarray(MASK[0]), **options)
        assert isinstance(model.transform(x), cupy.ndarray)
        assert distance(model.to_dense().get(), expected.to_dense()) < 1e-6
