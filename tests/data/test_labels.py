"""Labelled input is put in order by mode name and label, or refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import warpfit as wf
from tests.helpers import blobs, dense_model, distance, low_rank

LABELS = {
    "sample": [f"s{i}" for i in range(5)],
    "dose": [10, 0.1, 0.3, 3],
    "day": pd.to_datetime([f"2024-0{month}-05" for month in range(1, 7)]),
}
X = xr.DataArray(low_rank((5, 4, 6), 2, noise=0.05), LABELS, name="v")
SEEN = X.copy(data=np.random.default_rng(0).random(X.shape) > 0.15)
DOSES = [2, 0, 3, 1]
QUICK = {"max_iter": 3, "tol": 0}


def shuffled(x):
    return x.isel(dose=DOSES, day=slice(None, None, -1)).transpose("day", "sample", "dose")


@pytest.mark.parametrize(
    ("fit", "options"),
    [(wf.cp, {"rank": 2, "center": "dose"}), (wf.tucker, {"rank": (2, None, 2), "scale": "day"})],
)
def test_new_slices_get_the_same_scores_in_any_order(fit, options, device):
    model, new, seen = fit(X, device=device, **options, **QUICK), X[:2], SEEN[:2]
    expected = model.transform(new.values)
    for given in (new.sortby("dose"), shuffled(new), shuffled(new).rename(sample="patient")):
        assert distance(model.transform(given, "sample", device=device), expected) < 1e-12
    expected = model.transform(new.values, mask=seen.values)
    for given, mask in [
        (shuffled(new), shuffled(seen).values),
        (shuffled(new), seen[::-1]),
        (new, shuffled(seen)),
        (new.values, shuffled(seen)),
    ]:
        assert distance(model.transform(given, mask=mask, device=device), expected) < 1e-10


def test_a_long_table_in_another_order_gets_the_same_scores(tmp_path):
    model = wf.cp(X, 2, **QUICK)
    wf.save(model, tmp_path / "m")
    shuffled(X).to_dataframe().to_csv(tmp_path / "t.csv")  # where all labels are text
    new = wf.read(tmp_path / "t.csv", modes=["dose", "day", "sample"], value="v")
    assert distance(wf.load(tmp_path / "m").transform(new), model.transform(X)) < 1e-12


def test_rounding_and_default_labels_are_no_difference():
    model = wf.cp(X, 2, **QUICK)
    for new in (
        X.assign_coords(dose=X.dose.astype("float32") * (1 + 1e-7)),
        X.assign_coords(day=range(6)),
        X.assign_coords(day=[*"012345"]),
        xr.DataArray(X.values),
    ):
        assert np.array_equal(model.transform(new), model.transform(X))


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([10, 0.1, 0.3, 5], "along 'dose', .* has the unknown labels '5.0', and lacks .* '3.0'"),
        ([10, 0.1, 0.3, 0.3], "lacks the labels '3.0'"),
    ],
)
def test_labels_that_differ_are_named(labels, words):
    model, other = wf.cp(X, 2, **QUICK), X.assign_coords(dose=labels)
    for call in (
        lambda: model.transform(other),
        lambda: wf.cp(X, 2, mask=other > 0),
        lambda: wf.tucker(X, 2, init=wf.tucker(other, 2, **QUICK)),
    ):
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("fit", [wf.cp, wf.tucker])
def test_a_mask_follows_its_labels(fit):
    found, expected = (fit(X, 2, mask=mask, **QUICK) for mask in (shuffled(SEEN), SEEN.values))
    assert distance(dense_model(found), dense_model(expected)) < 1e-12


@pytest.mark.parametrize(
    ("fit", "rank", "other_rank"),
    [(wf.cp, 2, 2), (wf.tucker, (2, 3, 4), (4, 2, 3)), (wf.tucker, (2, None, 3), (3, 2, None))],
)
def test_a_start_follows_its_labels(fit, rank, other_rank):
    start, options = fit(X, rank, **QUICK), {"nonnegative": ["day"], "max_iter": 1, "tol": 0}
    scales, (sample, dose, day) = start
    if scales.ndim > 1:
        scales = (scales[:, DOSES] if start.whole_modes else scales).transpose(2, 0, 1)
    by_hand = scales, [day[::-1], sample, dose[DOSES]]
    found, expected = (fit(shuffled(X), other_rank, init=i, **options) for i in (start, by_hand))
    assert distance(dense_model(found), dense_model(expected)) < 1e-12


def test_fixed_factors_follow_their_labels_and_may_serve_other_samples():
    start = wf.cp(X, 2)
    new = shuffled(X).assign_coords(sample=[*"vwxyz"])
    frames = [pd.DataFrame(start.factors[m], X[X.dims[m]].values) for m in (2, 0, 1)]
    for init in (start, frames):
        found = wf.cp(new, 2, init=init, fixed_modes=["dose", "day"])
        assert distance(dense_model(found), shuffled(X.copy(data=start.to_dense())).values) < 1e-4
    with pytest.raises(ValueError, match="along 'sample', init has the unknown labels 's0'"):
        wf.cp(new, 2, init=start, fixed_modes=["sample"])
    with pytest.raises(ValueError, match="factor 1 has the unknown labels 's0'"):
        wf.cp(new, 2, init=frames, fixed_modes=["sample"])


def test_numbers_from_zero_are_labels_unless_pandas_made_them_up():
    x = X.assign_coords(dose=[2, 0, 3, 1])
    model = wf.cp(x, 2, **QUICK)
    new = x.sortby("dose").transpose(..., "dose").drop_vars("day").rename(dose="DOSE")
    assert np.array_equal(model.transform(new), model.transform(x))
    with pytest.raises(ValueError, match="unknown labels '4'"):
        wf.cp(x.sortby("dose"), 2, **QUICK).transform(x.assign_coords(dose=[1, 2, 3, 4]))
    table, seen = pd.DataFrame(X.values[0], [2, 0, 3, 1]), SEEN.values[0]
    with pytest.warns(UserWarning, match="default index, so it goes by position"):
        found = wf.cp(table, 1, mask=pd.DataFrame(seen))
    assert found.rel_error == wf.cp(table, 1, mask=seen).rel_error


def test_feature_names_may_repeat():
    x = xr.DataArray(abs(X.values[0]), {"gene": [*"AABCDE"]}, ["cell", "gene"])
    model = wf.NMF(1).fit(x)
    assert (model.feature_names_in_.tolist(), model.transform(x).shape) == ([*"AABCDE"], (4, 1))
    with pytest.raises(ValueError, match="another order"):
        model.transform(x[:, ::-1])


def test_modes_are_taken_by_name():
    assert wf.cp(X, 1, nonnegative=["day", 0]).nonnegative == (0, 2)
    assert wf.select_rank(X, [1], n_init=2, nonnegative=["dose"]).models[1].nonnegative == (1,)
    with pytest.raises(ValueError, match=r"one of \['sample', 'dose', 'day'\].* not 'gene'"):
        wf.tucker(X, 1, nonnegative=["gene"])
    weights = pd.DataFrame(np.arange(8.0).reshape(2, 4), columns=LABELS["dose"])
    assert wf.ttm(X, weights.sort_index(axis=1), "dose").equals(wf.ttm(X, weights.values, 1))
    factors = [None, weights.T.sort_index(), np.ones((6, 2))]
    expected = wf.mttkrp(X, [None, weights.values.T, factors[2]], 0)
    assert wf.mttkrp(X, factors, "sample").equals(expected)


def test_nmfs_own_start_follows_its_labels():
    x = abs(X[:, :, 0]).to_pandas()
    w, h = pd.DataFrame(x.values[:, :2], x.index), pd.DataFrame(x.values[:2], columns=x.columns)
    found, expected = (
        wf.NMF(init="custom", **QUICK).fit_transform(x, W=w[::step], H=h.iloc[:, ::step])
        for step in (-1, 1)
    )
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("make", [lambda: wf.NMF(1), lambda: wf.KMeans(2)])
def test_estimators_refuse_numbered_columns_in_another_order(make, tmp_path):
    x = pd.DataFrame(abs(blobs(20, 3)[0]), columns=[400, 410, 420])
    wf.save(make().fit(x), tmp_path / "m")
    model = wf.load(tmp_path / "m")
    assert np.array_equal(model.transform(x.values), model.transform(x))
    for new in (
        x[[410, 400, 420]],
        x.set_axis([410, 400, 7], axis=1),
        xr.DataArray(x)[:, [1, 0, 2]],
    ):
        with pytest.raises(ValueError, match="another order: 410 stands before 400"):
            model.transform(new)
    with pytest.raises(ValueError, match="init has the fit's columns in another order"):
        wf.KMeans(2, init=x.iloc[:2, ::-1]).fit(x)


def test_column_names_are_checked_before_the_work(monkeypatch):
    x = pd.DataFrame(abs(blobs(20, 3)[0]), columns=[*"abc"])
    model = wf.NMF(1).fit(x)
    monkeypatch.setattr(
        "warpfit.estimators.nmf.operand_of", lambda *_: pytest.fail("the work began")
    )
    with pytest.raises(ValueError, match="unseen at fit time"):
        model.transform(x.rename(columns={"a": "z"}))
    with pytest.raises(TypeError, match="string names"):
        model.fit(x.rename(columns={"a": 1}))
