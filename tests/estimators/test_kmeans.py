import numpy as np
import pytest
import sklearn.cluster
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

import warpfit as wf
from tests.helpers import blobs, distance, saved_model

X, _ = blobs(700, 6, 5)
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(X)) * 0.7


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "options",
    [
        {"n_clusters": 1},
        {"n_clusters": 7, "n_init": 3},
        {"n_clusters": 70, "tol": 1e-12},
        {"n_clusters": 4, "init": "random", "tol": 0.01},
        {"n_clusters": 9, "init": X[:9], "max_iter": 2},
    ],
    ids=["one", "restarts", "many", "random", "given"],
)
def test_the_same_seed_gives_scikit_learns_clusters(options, weights, device):
    found = wf.KMeans(**options, random_state=3, device=device).fit(X, sample_weight=weights)
    peer = sklearn.cluster.KMeans(**options, random_state=3).fit(X, sample_weight=weights)
    assert distance(found.cluster_centers_, peer.cluster_centers_) < 1e-12
    assert (found.n_iter_, found.labels_.tolist()) == (peer.n_iter_, peer.labels_.tolist())
    assert found.inertia_ == pytest.approx(peer.inertia_, rel=1e-12)
    assert found.score(X + 1, None, weights) == pytest.approx(peer.score(X + 1, None, weights))
    assert distance(found.transform(X), cdist(X, peer.cluster_centers_)) < 1e-8


def test_float32_reaches_the_inertia_of_float64(device):
    found = wf.KMeans(20, init=X[:20], dtype="float32", device=device).fit(X)
    assert found.cluster_centers_.dtype == np.float32
    peer = sklearn.cluster.KMeans(20, init=X[:20]).fit(X)
    assert found.inertia_ == pytest.approx(peer.inertia_, rel=1e-5)
    assert (found.predict(X) == found.labels_).all()


def test_empty_clusters_take_the_furthest_samples(device):
    start = np.r_[X[:3], X[:1] + 50, X[:1] - 50]
    found = wf.KMeans(5, init=start, device=device).fit(X)
    assert found.inertia_ == pytest.approx(sklearn.cluster.KMeans(5, init=start).fit(X).inertia_)
    assert (start[3] == X[0] + 50).all()


def test_a_sample_of_no_weight_is_no_centre(device):
    x, weights = np.r_[X, X[:1] + 99], np.r_[np.ones(len(X)), 0]
    for init in ("k-means++", np.r_[X[:2], X[:1] - 50]):
        found = wf.KMeans(3, init=init, device=device).fit(x, sample_weight=weights)
        assert abs(found.cluster_centers_).max() < 5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("distinct", [1, 3])
def test_too_few_distinct_rows_end_soon_with_a_warning(distinct, dtype, device):
    model = wf.KMeans(5, random_state=0, tol=0, dtype=dtype, device=device)
    with pytest.warns(ConvergenceWarning, match="of the 5 clusters"):
        model.fit(X[:distinct].repeat(11, 0))
    assert model.n_iter_ <= 3
    assert model.inertia_ < 1e-10


def test_the_inertia_of_tight_clusters_far_apart_is_right(device):
    x, y = blobs(300, spread=1e-4)
    x = x.astype(np.float32)
    expected = sum(np.var(x[y == c].astype(float), 0).sum() * 100 for c in range(3))
    assert wf.KMeans(3, random_state=0, device=device).fit(x).inertia_ == pytest.approx(
        expected, 1e-3
    )


def test_an_outlier_is_drawn_once(device):
    x = np.r_[X[:1] + 1e7, X[1:]].astype(np.float32)
    found, exact = (
        wf.KMeans(9, max_iter=1, random_state=0, dtype=dtype, device=device).fit(x).inertia_
        for dtype in ("float32", "float64")
    )
    assert found == pytest.approx(exact, 1e-3)


def test_a_far_group_gets_its_share_of_the_start_in_float32(device):
    x, _ = blobs(600, 2, spread=0.03)
    x = np.c_[10 * x, -3000 * (np.arange(600) % 10 < 3)].astype(np.float32)
    assert wf.KMeans(6, n_init=3, random_state=0, device=device).fit(x).inertia_ < 120


def test_a_function_gives_the_starts(device, tmp_path):
    def some_samples(x, count, random_state):
        return x[random_state.choice(len(x), count, replace=False)]

    found = wf.KMeans(7, init=some_samples, random_state=3, device=device).fit(X)
    peer = sklearn.cluster.KMeans(7, init=some_samples, random_state=3).fit(X)
    assert distance(found.cluster_centers_, peer.cluster_centers_) < 1e-12
    wf.save(found, tmp_path / "model")
    assert (wf.load(tmp_path / "model").predict(X) == peer.labels_).all()


@pytest.mark.parametrize("weights", [np.ones(len(X)), WEIGHTS], ids=["plain", "weighted"])
def test_partial_fit_keeps_the_mean_of_all_that_joined(weights, device):
    model, joined = wf.KMeans(9, tol=0, random_state=0, device=device), []
    for rows in np.split(np.arange(len(X)), [300, 306, 500]):  # one is smaller than n_clusters
        joined += [model.predict(X[rows])] if joined else []
        model.partial_fit(X[rows], sample_weight=weights[rows])
        joined = joined or [model.labels_]
    members = (np.concatenate(joined) == np.arange(9)[:, None]) * weights
    assert distance(model.cluster_centers_, members @ X / members.sum(1, keepdims=True)) < 1e-12
    assert model.inertia_ == pytest.approx(-model.score(X[rows], None, weights[rows]))
    with pytest.raises(ValueError, match="n_clusters cannot change"):
        model.set_params(n_clusters=3).partial_fit(X)


def test_a_model_of_the_first_release_learns_more(tmp_path):
    model = saved_model("KMeans", tmp_path)
    before, size = model.cluster_centers_.copy(), np.count_nonzero(model.labels_ == 0)
    model.partial_fit(before[:1] + 0.01)
    assert model.cluster_centers_[0] == pytest.approx(before[0] + 0.01 / (size + 1))


@pytest.mark.parametrize("outlier", [1e20, 1e37])
def test_a_fill_value_does_not_blur_the_other_centres(outlier, device):
    x = np.r_[X, np.full((1, 6), outlier)]
    found = wf.KMeans(4, init=x[[0, 1, 2, -1]], tol=0, device=device).fit(x)
    peer = sklearn.cluster.KMeans(3, init=X[:3], tol=0).fit(X)
    assert distance(found.cluster_centers_[:3], peer.cluster_centers_) < 1e-12


@pytest.mark.parametrize(("dtype", "outlier"), [("float32", 1e12), ("float64", 1e30)])
def test_a_few_rows_between_zeros_and_an_outlier_keep_their_digits(dtype, outlier, device):
    x = np.zeros((25_600, 2), dtype)
    x[1:50], x[101:150], x[7] = 1.1, 5.1, outlier
    found = wf.KMeans(4, random_state=0, device=device).fit(x).cluster_centers_[:, 0]
    assert np.sort(found) == pytest.approx([0, 1.1, 5.1, outlier])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 701}, "n_clusters=701 is more than n_samples=700"),
        ({"n_clusters": 0}, "n_clusters must be at least 1"),
        ({"init": "kmeans++"}, "init must be 'k-means.*an array or a function"),
        ({"init": X[:7]}, r"init must have shape \(8, 6\)"),
        ({"init": X[:8] * np.nan}, "init has NaN"),
        ({"n_init": "warn"}, "n_init must be 'auto' or a number"),
        ({"tol": -1}, "tol must be finite and not negative"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        wf.KMeans(**options).fit(X)
