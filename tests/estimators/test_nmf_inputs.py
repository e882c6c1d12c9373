"""What `NMF` does with awkward and bad input."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import LAYOUTS, distance
from tests.nmf import RULES, planted

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = planted(noise=0.05)
X[X < 0.2] = 0


def with_cell(value, x=X):
    x = x.copy()
    x[3, 5] = value
    return x


@pytest.mark.parametrize("rule", RULES[:3], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_unit_of_the_data_changes_nothing(rule, dtype, device):
    plain = wf.NMF(4, device=device, **rule)
    expected = plain.fit_transform(X.astype(dtype)) @ plain.components_
    for scale in (1e-30, 1e-9, 1e3, 1e20):
        model, x = wf.NMF(4, device=device, **rule), (X * scale).astype(dtype)
        assert distance(model.fit_transform(x) @ model.components_ / scale, expected) < 1e-3
        assert abs(model.n_iter_ - plain.n_iter_) <= 10
        unit = scale ** (rule.get("beta_loss", 2) / 2)
        assert model.reconstruction_err_ / unit == pytest.approx(plain.reconstruction_err_, 1e-3)
        assert distance(plain.transform(x) @ plain.components_ / scale, expected) < 1e-3


def jumbled(x):
    """Each entry in two halves, in no order."""
    entries = sp.coo_array(x)
    order = np.random.default_rng(0).permutation(2 * entries.nnz) % entries.nnz
    return sp.coo_array((entries.data[order] / 2, [c[order] for c in entries.coords]), x.shape)


FORMS = {name: form for name, form in LAYOUTS.items() if name != "permuted"} | {
    "csr": sp.csr_matrix,
    "csc": sp.csc_array,
    "lil": sp.lil_array,
    "jumbled": jumbled,
    "pandas": pd.DataFrame,
    "xarray": xr.DataArray,
}


@pytest.mark.parametrize("rule", [RULES[0], RULES[2]], ids=str)
@pytest.mark.parametrize("x", [X, with_cell(np.nan)], ids=["complete", "missing"])
def test_every_form_of_the_data(rule, x, device):
    model = wf.NMF(4, max_iter=10, device=device, **rule)
    expected = model.fit_transform(x)
    for name, form in FORMS.items():
        found = model.fit_transform(form(x))
        assert isinstance(found, np.ndarray), name
        assert distance(found, expected) < 1e-8, name


def test_integers_booleans_and_masked_arrays(device):
    model = wf.NMF(4, max_iter=10, device=device)
    for x in ((9 * X).astype("uint8"), X > 0.5, sp.csr_array((9 * X).astype(int))):
        assert np.array_equal(model.fit_transform(x), model.fit_transform(x.astype("float32")))
    expected = model.fit_transform(with_cell(np.nan))
    for value in (0, -999, np.inf):
        masked = np.ma.array(with_cell(value), mask=with_cell(np.nan) != with_cell(np.nan))
        assert np.array_equal(model.fit_transform(masked), expected)


@pytest.mark.parametrize("layout", ["to_dense", "to_sparse", "to_sparse_csr"])
def test_torch_in_and_out(layout, device):
    x, model = torch.tensor(X, device=device, requires_grad=True), wf.NMF(4, max_iter=10)
    w = model.fit_transform(given := getattr(x, layout)())
    assert (w.device, w.requires_grad) == (x.device, False)
    assert distance(w, wf.NMF(4, max_iter=10, device="cpu").fit_transform(X)) < 1e-6
    assert distance(model.transform(given), w) < 1e-6
    assert distance(model.inverse_transform(w), w.cpu().numpy() @ model.components_) < 1e-12
    assert np.array_equal(x.numpy(force=True), X)


@pytest.mark.gpu
def test_cupy_in_and_out():
    cupy, sparse = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse")
    model, classes = wf.NMF(4, max_iter=10), np.arange(len(X)) % 2
    expected = model.fit_transform(X)
    for x in (cupy.asarray(X), sparse.csr_matrix(sp.csr_matrix(X))):
        w = model.fit_transform(x)
        assert distance(w.get(), expected) < 1e-6
        assert isinstance(model.inverse_transform(w), cupy.ndarray)
        assert wf.SemiSupervisedNMF().fit_transform(x, cupy.asarray(classes)).get().shape == (60, 4)
        assert isinstance(wf.consensus_nmf(x, 4, n_init=4).usages, cupy.ndarray)


def test_names_of_features():
    table = pd.DataFrame(X, [f"cell{i}" for i in range(60)], [f"gene{i}" for i in range(40)])
    for x in (xr.DataArray(table), table):
        model = wf.NMF(2).fit(x)
        assert list(model.feature_names_in_) == list(table.columns)
    with pytest.raises(ValueError, match="same order"):
        model.transform(table.iloc[:, ::-1])
    w = model.set_output(transform="pandas").transform(table)
    assert (list(w.columns), w.index.equals(table.index)) == (["nmf0", "nmf1"], True)


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_zero_slices_and_constant_data(rule, form, device):
    fit, x = partial(wf.NMF, device=device, dtype="float32", **rule), X.copy()
    x[7], x[:, 2] = 0, 0
    w = (model := fit(4, max_iter=20)).fit_transform(form(x))
    assert np.isfinite(w).all()
    assert not w[7].any()
    assert not model.components_[:, 2].any()
    for value in (0.0, 1.0):
        w = (model := fit(2)).fit_transform(form(np.full((3, 4), value)))
        np.testing.assert_allclose(w @ model.components_, value, atol=1e-5)


@pytest.mark.parametrize("rule", RULES[:3], ids=str)
def test_a_slice_with_no_observed_cell(rule, device):
    x, model = X.copy(), wf.NMF(4, max_iter=20, device=device, **rule)
    x[:, 9] = np.nan
    with pytest.warns(UserWarning, match="along mode 1, X has no observed cell in slice 9"):
        model.fit(x)
    assert not model.components_[:, 9].any()
    x[4] = np.nan
    with pytest.warns(UserWarning, match="along mode 0, X has no observed cell in slice 4"):
        assert not model.transform(x)[4].any()


def test_a_large_sparse_matrix_is_never_dense(device):
    x = sp.random_array((200_000, 150_000), density=3e-6, rng=0, dtype="float32")
    for rule in (RULES[0], RULES[2]):
        model = wf.NMF(2, max_iter=4, device=device, **rule)
        assert model.fit_transform(x).shape == (200_000, 2)
        assert np.isfinite(model.reconstruction_err_)


def test_a_start_is_not_changed(device):
    w, h = planted(60, 4) + 0.1, torch.tensor(planted(4, 40) + 0.1, device=device)
    before = w.copy(), h.clone()
    wf.NMF(init="custom", max_iter=5, device=device).fit(X, W=w, H=h)
    assert (np.array_equal(w, before[0]), h.equal(before[1])) == (True, True)


def test_a_model_from_a_gpu_works_without_one():
    model = wf.NMF(4, device="cpu").fit(X)
    moved = pickle.loads(pickle.dumps(model)).set_params(device="cuda:99")
    assert distance(moved.transform(X), model.transform(X)) < 1e-6
    with pytest.raises(ValueError, match="'cuda:99' is not available"):
        moved.fit(X)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (with_cell(-2), {}, ValueError, r"has -2 at \[3, 5\]"),
        (np.asfortranarray(with_cell(-2)), {}, ValueError, r"has -2 at \[3, 5\]"),
        (sp.csc_array(with_cell(-2)), {}, ValueError, r"has -2 at \[3, 5\]"),
        (with_cell(np.inf), {}, ValueError, r"infinity.* at \[3, 5\]"),
        (X * np.nan, {}, ValueError, "no observed cell"),
        (X[:0], {}, ValueError, "0 sample"),
        (torch.ones(2, 3, 4), {}, ValueError, "samples x features"),
        (pd.DataFrame({"name": ["a"], "n": [1]}), {}, TypeError, "column 'name'"),
        (X, {"n_components": 0}, ValueError, "n_components must be at least 1"),
        (X, {"n_components": 2.5}, TypeError, "n_components must be a whole number"),
        (X, {"n_components": 41, "init": "nndsvda"}, ValueError, "at most 40 components"),
        (X, {"n_components": 10**7}, MemoryError, "needs at least"),
        (X, {"init": "svd"}, ValueError, "init must be None, 'random'"),
        (X, {"init": "custom"}, ValueError, "needs both W and H"),
        (X, {"solver": "hals"}, ValueError, "solver must be 'cd', 'mu' or 'additive'"),
        (X, {"beta_loss": "kl"}, ValueError, "'itakura-saito' or a number"),
        (X, {"beta_loss": 1}, ValueError, "Use solver='mu'"),
        (X, {"beta_loss": 0, "solver": "mu"}, ValueError, "contains zeros"),
        (sp.csr_array(X), {"beta_loss": 0, "solver": "mu"}, ValueError, "contains zeros"),
        (X, {"step": 2}, ValueError, "step must be above 0 and below 2"),
        (X, {"l1_ratio": 1.5}, ValueError, "l1_ratio must be from 0 to 1"),
        (X, {"alpha_H": -1}, ValueError, "alpha_H must be finite and not negative"),
        (X, {"n_init": 0}, ValueError, "n_init must be at least 1"),
        (X, {"dtype": "int8"}, ValueError, "dtype must be"),
        (X, {"precision": "low"}, ValueError, "precision must be"),
    ],
)
def test_bad_input(x, options, error, message, device):
    model = wf.NMF(device=device, **{"n_components": 2} | options)
    with pytest.raises(error, match=message):
        model.fit(x)
    assert not hasattr(model, "n_features_in_")


def test_a_bad_start():
    model, w, h = wf.NMF(init="custom"), np.ones((60, 2)), np.ones((2, 40))
    for start, message in [
        ({"W": w.T, "H": h}, r"W must have shape \(60, 2\)"),
        ({"W": w, "H": -h}, "H must have no negative value"),
        ({"W": w * np.nan, "H": h}, "W must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, **start)
    with pytest.warns(RuntimeWarning, match="ignored unless init='custom'"):
        wf.NMF(2).fit(X, W=w, H=h)
