import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split

import warpfit as wf
from benchmarks.mbp import table
from tests.helpers import blobs, distance
from warpfit.solvers import rbf

X, Y = blobs(400, 4, 4, spread=0.4)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("float64", 1e-9)])
def test_a_fit_is_its_definition(dtype, limit, device, monkeypatch):
    monkeypatch.setattr(rbf, "_CELLS_AT_ONCE", 2000)
    monkeypatch.setattr(rbf, "_PANEL", 5)
    y = np.c_[np.sin(X[:, 0]), 100 + X[:, 1] * X[:, 2]]
    model = wf.RBFRegressor(12, width_scale=1.5, random_state=0, dtype=dtype, device=device).fit(
        X, y
    )
    centres = model.centers_.astype(float)
    own = cdist(X, centres).argmin(1)
    assert distance(centres, np.array([X[own == unit].mean(0) for unit in range(12)])) < 0.02
    widths = 1.5 * np.sqrt(np.sort(cdist(centres, centres) ** 2)[:, 1:4].mean(1))
    assert distance(model.widths_, widths) < 1e-12
    units = np.exp(-(cdist(X, centres) ** 2) / (2 * widths**2))
    peer = Ridge(1e-3).fit(units, y)
    assert distance(model.coef_, peer.coef_) < limit
    assert distance(model.predict(X), peer.predict(units)) < limit / 100


@pytest.mark.parametrize("classes", [2, 4])
def test_a_classifier_regresses_on_its_classes(classes, device):
    y, options = Y % classes, {"random_state": 0, "device": device}
    model = wf.RBFClassifier(20, **options).fit(X, y)
    peer = wf.RBFRegressor(20, **options).fit(X, np.eye(4)[y] if classes > 2 else 2 * y - 1)
    assert distance(model.decision_function(X), peer.predict(X)) < 1e-12
    assert model.score(X, y) > 0.9


def test_satellite(data, device):
    x, fresh, y, answers = train_test_split(*table("satellite"), random_state=0)
    assert (
        wf.RBFClassifier(150, random_state=0, device=device).fit(x, y).score(fresh, answers) > 0.88
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("distinct", [1, 2, 7])
def test_there_are_no_more_centres_than_distinct_samples(distinct, dtype, device):
    x, y = X[:distinct].repeat(3, 0), np.arange(distinct).repeat(3)
    model = wf.RBFRegressor(alpha=1e-8, dtype=dtype, device=device).fit(x, y)
    assert len(model.centers_) == distinct
    assert abs(model.predict(x) - y).max() < 1e-3


def test_only_a_sample_that_is_wrong_and_far_becomes_a_centre(device):
    model = wf.RBFRegressor(10, novel_error=0.5, novel_distance=2, device=device).fit(X, X[:, 0])
    far = X[:1] + 9
    for x, y, count in [(X[:1], [9], 10), (far, None, 10), (far, [30], 11), (far + 0.1, [9], 11)]:
        assert len(model.partial_fit(x, y or model.predict(x)).centers_) == count
    assert (model.centers_[-1] == far[0]).all()


def test_new_centres_of_a_batch_keep_their_distance(device):
    model = wf.RBFClassifier(novel_distance=1.0, device=device).partial_fit(X, Y, range(4))
    assert pdist(model.centers_).min() > 1 >= cdist(X, model.centers_).min(1).max()


@pytest.mark.parametrize("batch", [1, 40])
def test_a_stream_sorted_by_class_is_not_forgotten(batch, device):
    order, model = np.argsort(Y[:120], kind="stable"), wf.RBFClassifier(10, device=device)
    for rows in order.reshape(-1, batch):
        model.partial_fit(X[rows], Y[rows], classes=range(4))
    assert model.score(X[120:], Y[120:]) > 0.85
    assert len(model.centers_) < 50


def test_a_noisy_stream_is_averaged(device):
    rng, model = np.random.default_rng(0), wf.RBFRegressor(20, device=device)
    for x in rng.uniform(-3, 3, (50, 20, 1)):
        model.partial_fit(x, np.sin(2 * x[:, 0]) + rng.normal(0, 0.2, 20))
    grid = np.linspace(-3, 3, 99)
    assert model.score(grid[:, None], np.sin(2 * grid)) > 0.98


def test_a_stream_grows_only_to_its_limit(device):
    x, model = np.arange(300.0)[:, None], wf.RBFRegressor(3, device=device)
    for part in np.split(x, 6):
        model.partial_fit(part, np.sin(part[:, 0]))
    assert len(model.centers_) == 30
    assert len(wf.RBFRegressor(max_centers=1).partial_fit(x, x).centers_) == 1


@pytest.mark.parametrize("spread", [1, 0.01])
def test_float32_centres_are_as_good_as_float64s(spread, device):
    x, y = blobs(3000, 30, spread=spread)
    fits = (
        wf.RBFClassifier(30, random_state=0, dtype=t, device=device) for t in ("float32", "float64")
    )
    found, exact = (cdist(x, model.fit(x, y).centers_).min(1).mean() for model in fits)
    assert found == pytest.approx(exact, 0.005)


def test_an_outlier_costs_one_centre(device):
    x = np.r_[X[:1] + 1e9, X[1:]].astype(np.float32)
    model = wf.RBFClassifier(30, random_state=0, device=device).fit(x, Y)
    assert (len(model.centers_), model.score(x, Y) > 0.9) == (30, True)


def test_targets_far_from_zero_keep_their_digits(device):
    x, y = X.astype(np.float32), 1.7e9 + X[:, 0]
    assert wf.RBFRegressor(random_state=0, device=device).fit(x, y).score(x, y) > 0.98


def test_partial_fit_refuses_what_does_not_match():
    with pytest.raises(ValueError, match="classes must be passed"):
        wf.RBFClassifier().partial_fit(X, Y)
    model = wf.RBFClassifier(5).fit(X, Y)
    with pytest.raises(ValueError, match="not among the classes"):
        model.partial_fit(X, Y + 1)
    with pytest.raises(ValueError, match="not the same as on last call"):
        model.partial_fit(X, Y, range(5))
    with pytest.raises(ValueError, match="y has 4 columns, but had 1"):
        wf.RBFRegressor(5).fit(X, Y).partial_fit(X, X)
