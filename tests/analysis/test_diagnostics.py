"""`diagnose`, `match`, `split_half` and the variance explained, against NumPy and TLViz."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import distance, low_rank
from warpfit.data.operands.make.sparse import SparseBuilder
from warpfit.data.operands.stream import Stream
from warpfit.solvers.als import halves

X = low_rank((21, 9, 12), 3, noise=0.1, draw="standard_normal")
SEEN = np.random.default_rng(0).random(X.shape) < 0.8
THIN = X * (np.random.default_rng(1).random(X.shape) < 0.5)
LABELLED = xr.DataArray(
    X,
    {
        "patient": [f"P{i}" for i in range(21)],
        "gene": [*"abcdefghi"],
        "age": ("patient", range(21)),
    },
    ["patient", "gene", "time"],
)
FEW = {"max_iter": 12, "tol": 0, "random_state": 0}
MODELS = {
    "cp": partial(wf.cp, rank=3, ridge=1e-2, **FEW),
    "tucker": partial(wf.tucker, rank=(3, 2, 4), **FEW),
    "tucker with a whole mode": partial(wf.tucker, rank=(None, 2, 3), **FEW),
}
# Each has what is given, its mask, and the cells that it stands for.
FORMS = {
    "dense": (X, None, X),
    "Fortran": (np.asfortranarray(1e200 * X), None, 1e200 * X),
    "masked": (np.where(SEEN, X, -999), SEEN, np.where(SEEN, X, np.nan)),
    "NaN": (np.where(SEEN, X, np.nan), None, np.where(SEEN, X, np.nan)),
    "sparse": (sp.coo_array(THIN), None, THIN),
    "sparse and masked": (sp.coo_array(THIN), SEEN, np.where(SEEN, THIN, np.nan)),
    "stored": (sp.coo_array(X * SEEN), "stored", np.where(SEEN, X, np.nan)),
}


def assert_sums(table, cells, fitted, mode):
    unit, others = np.nanmax(abs(cells)), tuple({*range(cells.ndim)} - {mode})
    errors, squares = (np.nanmean((part / unit) ** 2, others) for part in (cells - fitted, cells))
    assert distance(table["residual"], unit * errors**0.5) < 1e-9
    assert distance(table["rel_error"], (errors / squares) ** 0.5) < 1e-9
    assert table["observed"].tolist() == np.isfinite(cells).sum(others).tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", MODELS)
def test_each_slices_residual(kind, form, device):
    x, mask, cells = FORMS[form]
    model = MODELS[kind](cells, device="cpu")
    for mode in range(3):
        table = wf.diagnose(model, x, mode=mode, mask=mask, device=device)
        assert_sums(table, cells, model.to_dense(), mode)
        assert table.attrs["explained_variance"] == pytest.approx(model.explained_variance)


@pytest.mark.parametrize("options", [{}, {"center": 1, "scale": 2}])
def test_streamed_data_is_read_twice(options, device, monkeypatch, tmp_path):
    cells = np.tile(FORMS["NaN"][2] + 5, (40, 1, 1))
    np.save(tmp_path / "x.npy", cells)
    model, passes, slabs = MODELS["cp"](cells, **options), [], Stream.__iter__
    monkeypatch.setattr(Stream, "__iter__", lambda self: passes.append(1) or slabs(self))
    mapped = np.load(tmp_path / "x.npy", "r")
    table = wf.diagnose(model, mapped, mode=0, max_memory="400kB", device=device)
    center, scale = (model.center, model.scale) if options else (0, 1)
    assert_sums(table, (cells - center) / scale, (model.to_dense() - center) / scale, 0)
    assert len(passes) == 2


def test_streamed_sparse_data(device, monkeypatch):
    monkeypatch.setattr(SparseBuilder, "_fits_on_device", lambda _: False)
    monkeypatch.setattr(SparseBuilder, "_slab_size", lambda _: 400)
    x, mask, cells = FORMS["sparse and masked"]
    model = MODELS["cp"](cells)
    for mode in (0, 2):
        table = wf.diagnose(model, x, mode=mode, mask=mask, device=device)
        assert_sums(table, cells, model.to_dense(), mode)


def test_labels_in_any_order_and_a_slice_with_no_cell():
    x = LABELLED.where(LABELLED.patient != "P3")
    with pytest.warns(UserWarning, match="no observed cell"):
        model = MODELS["cp"](x)
    table = wf.diagnose(model, x[::-1].transpose("time", "patient", "gene"), mode="patient")
    pd.testing.assert_frame_equal(table, wf.diagnose(model, x, mode=0))
    assert table.loc["P3"].tolist() == pytest.approx([0, np.nan, np.nan, 0, False, 3], nan_ok=True)
    with pytest.raises(ValueError, match="must have the model's shape"):
        wf.diagnose(model, X[1:], mode=0)


def test_nmf_and_its_consensus():
    x = abs(X[:, :, 0])
    estimator, result = wf.NMF(2).fit(x), wf.consensus_nmf(x, 2, n_init=4, random_state=0)
    assert_sums(
        wf.diagnose(estimator, x, mode=0), x, estimator.transform(x) @ estimator.components_, 0
    )
    assert_sums(wf.diagnose(result, x, mode="feature"), x, result.usages @ result.components, 1)
    assert wf.match(estimator, result).score > 0.99


def test_outliers_are_flagged_and_ordinary_slices_are_not():
    alarms = 0
    for seed in range(20):
        x = low_rank((40, 9, 12), 2, noise=0.1, seed=seed, draw="standard_normal")
        x[7, 1:] = x[7, :, 2:] = np.nan  # two cells, whose mean square is a matter of chance
        alarms += wf.diagnose(wf.cp(x, 2, **FEW), x, mode=0)["outlier"].sum()
    assert alarms <= 1
    x[3] += np.random.default_rng(0).normal(0, 0.5, (9, 12))
    x[5] += 3 * np.outer(np.sin(range(9)), np.cos(range(12)))
    table = wf.diagnose(wf.cp(x, 3, n_init=3, ridge=1e-4, random_state=0), x, mode=0)
    assert table.index[table["outlier"]].tolist() == [3, 5]
    assert (table["residual"].idxmax(), table["leverage"].idxmax()) == (3, 5)


@pytest.mark.parametrize("x", [np.zeros((4, 5, 6)), low_rank(rank=1)], ids=["zeros", "exact"])
def test_an_exact_fit_has_no_outlier(x):
    assert not wf.diagnose(wf.cp(x, 1), x, mode=0)["outlier"].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_component_of_zeros_adds_no_leverage(dtype):
    model = wf.cp(x := X.astype(dtype), 2, **FEW)
    model.factors[0][:, 1], first = 0, model.factors[0][:, 0]
    assert distance(wf.diagnose(model, x, mode=0)["leverage"].values, first**2) < 1e-6


def test_they_agree_with_tlviz():
    tlviz = pytest.importorskip("tlviz")
    model, other = wf.cp(X, 3, random_state=0), wf.cp(X + 0.3 * THIN, 3, random_state=0)
    theirs, table = (model.weights, model.factors), wf.diagnose(model, X, mode=1)
    assert distance(table["leverage"], tlviz.outliers.compute_leverage(model.factors[1])) < 1e-12
    sums = tlviz.outliers.compute_slabwise_sse(model.to_dense(), X, normalise=False, mode=1)
    assert distance(table["residual"] ** 2 * table["observed"], sums) < 1e-12
    assert model.explained_variance == pytest.approx(tlviz.model_evaluation.fit(theirs, X))
    shares = tlviz.factor_tools.percentage_variation(theirs, X, method="data")
    assert distance(100 * model.component_variance, shares) < 1e-12
    score, order = tlviz.factor_tools.factor_match_score(
        theirs, tuple(other), consider_weights=False, return_permutation=True
    )
    found = wf.match(model, other)
    assert (found.score, found.order.tolist()) == (pytest.approx(score), [*order])


@pytest.mark.parametrize("form", ["Fortran", "NaN", "sparse and masked", "stored"])
def test_a_components_variance_is_over_the_observed_cells(form, device):
    x, mask, cells = FORMS[form]
    model, unit = MODELS["cp"](x, mask=mask, device=device), np.nanmax(abs(cells))
    parts = np.einsum("r,ir,jr,kr->rijk", model.weights / unit, *model.factors) * np.isfinite(cells)
    expected = (parts**2).sum((1, 2, 3)) / np.nansum((cells / unit) ** 2)
    assert distance(model.component_variance, expected) < 1e-9


def test_tuckers_components_share_what_it_explains():
    model = MODELS["tucker"](X)
    expected = (model.core**2).sum((0, 2)) / (X**2).sum()
    assert distance(model.component_variance[1], expected) < 1e-9


def test_match_goes_by_labels_and_ignores_size_and_sign():
    model = MODELS["cp"](LABELLED)
    turned = MODELS["cp"](
        LABELLED[:, ::-1].transpose("gene", "time", "patient"), init=model, max_iter=1
    )
    assert wf.match(model, turned).score > 0.999
    found = wf.match(model, [-3e200 * factor[:, [2, 0]] for factor in model.factors])
    assert (found.order.tolist(), found.score) == ([1, -1, 0], pytest.approx(1))
    fewer = MODELS["cp"](LABELLED[:15])
    assert wf.match(model, fewer, modes=["gene", "time"]).score > 0.99
    with pytest.raises(ValueError, match="lacks the labels"):
        wf.match(model, fewer)
    with pytest.raises(ValueError, match="Give the modes that they share"):
        wf.match(model, fewer.factors)
    with pytest.raises(TypeError, match="can be rotated"):
        wf.match(model, MODELS["tucker"](X))


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_each_half_gets_the_fit_that_it_would_alone(form, mode, device):
    x, mask, cells = FORMS[form]
    options = {"n_init": 3, "tol": 1e-9, "ridge": 1e-3, "random_state": 0}
    rank = 1 if "sparse" in form else 3
    result = wf.split_half(x, rank, mode=mode, mask=mask, device=device, **options)
    assert sorted(np.concatenate(result.halves)) == [*range(X.shape[mode])]
    for model, slices in zip(result.models, result.halves, strict=True):
        alone = wf.cp(cells.take(slices, mode), rank, device="cpu", **options)
        assert model.rel_error == pytest.approx(alone.rel_error, rel=1e-3)
        assert wf.match(model.factors, alone).score > 0.999
    again = wf.match(*result.models, modes=[1 - mode, 2])
    assert (again.order.tolist(), again.score) == ([*range(rank)], pytest.approx(result.score))


def test_halves_keep_their_labels_and_share_one_wave(device, monkeypatch):
    waves, start = [], halves._SideBySide.start
    monkeypatch.setattr(halves._SideBySide, "start", lambda s, n: waves.append(n) or start(s, n))
    split = partial(wf.split_half, LABELLED, 3, mode="patient", scale="patient", random_state=0)
    result = split(device=device)
    assert (waves, result.score > 0.99) == ([range(20)], True)
    for model, slices in zip(result.models, result.halves, strict=True):
        assert model.loadings("patient")["age"].to_dict() == {f"P{i}": i for i in slices}
        assert distance(model.to_dense(), X[slices]) < 0.15
    assert split(device=device, max_memory="90kB").score == pytest.approx(result.score, abs=1e-4)
    assert len(waves) > 2


def test_halves_of_torch_data_stay_torch(device):
    result = wf.split_half(torch.tensor(X, device=device).float(), 3, n_init=2, random_state=0)
    assert result.models[1].factors[0].device.type == device


def test_splits_that_cannot_tell():
    with pytest.raises(ValueError, match="one slice along mode 0"):
        wf.split_half(X[:1], 1)
    lone = X * (np.arange(len(X)) == 2)[:, None, None]
    for x, mask in [(lone, lone != 0), (sp.coo_array(lone), "stored")]:
        with pytest.raises(ValueError, match="a half has no"), pytest.warns(match="zero loadings"):
            wf.split_half(x, 1, mask=mask)
    with pytest.warns(UserWarning, match="a half has fewer slices"):
        wf.split_half(X[:3], 2, ridge=0.1, **FEW)
    with pytest.warns(UserWarning, match="can be rotated"):
        wf.split_half(X[:, :, 0], 2, **FEW)
