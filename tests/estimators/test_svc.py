import numpy as np
import pytest
import sklearn.svm
import torch
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

import warpfit as wf
from benchmarks.distance_peers import dual_objectives, optimality_gap
from tests.helpers import blobs, distance
from warpfit.solvers.svm import plan

FRESH = np.random.default_rng(1).standard_normal((200, 5))


def both(x, y, device, weights=None, **options):
    options = {"tol": 1e-7, "decision_function_shape": "ovo"} | options
    models = wf.SVC(**options, device=device), sklearn.svm.SVC(**options)
    return [model.fit(x, y, sample_weight=weights) for model in models]


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"C": 3},
        {"gamma": "auto", "class_weight": "balanced"},
        {"kernel": "linear", "class_weight": {0: 2.5}},
        {"kernel": "poly", "degree": 2, "coef0": 1},
        {"kernel": "sigmoid", "gamma": 0.01, "coef0": -0.5},
    ],
    ids=lambda options: options.get("kernel", "rbf"),
)
def test_attributes_and_decisions_are_scikit_learns(options, classes, device):
    x, y = blobs(203, classes=classes)
    found, peer = both(x + 0.3, y, device, np.linspace(0.5, 2, len(x)), **options)
    for name in ("support_", "n_support_", "support_vectors_", "class_weight_"):
        np.testing.assert_allclose(getattr(found, name), getattr(peer, name))
    for name in ("dual_coef_", "intercept_", "coef_"):
        assert hasattr(found, name) == hasattr(peer, name)
        if hasattr(peer, name):
            assert distance(getattr(found, name), getattr(peer, name)) < 2e-3
    for shape, ties in [("ovo", False), ("ovr", False), ("ovr", True)]:
        for model in (found, peer):
            model.set_params(decision_function_shape=shape, break_ties=ties)
        assert distance(found.decision_function(FRESH), peer.decision_function(FRESH)) < 1e-4
        assert (found.predict(FRESH) == peer.predict(FRESH)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_few_support_vectors_among_many_samples(kernel, dtype, device):
    x, y = blobs(3000, spread=0.1)
    found, peer = both(x.astype(dtype), y, device, kernel=kernel, C=10, tol=1e-5)
    assert len(found.support_) < 50
    assert distance(found.decision_function(x), peer.decision_function(x)) < 1e-3


def test_ukf_is_its_formula(device):
    x, y = blobs(150)

    def kernel(a, b):
        return (1 + 0.2 * cdist(a, b, "sqeuclidean")) ** -1.5

    found = wf.SVC(kernel="ukf", gamma=0.2, degree=1.5, tol=1e-7, device=device).fit(x, y)
    peer = sklearn.svm.SVC(kernel=kernel, tol=1e-7).fit(x, y)
    assert distance(found.decision_function(FRESH), peer.decision_function(FRESH)) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("cache_size", [None, 2])
def test_many_working_sets_reach_libsvms_objective(cache_size, dtype, device):
    x, y = blobs(2500, classes=4)
    y = np.minimum(y, 2)
    found = wf.SVC(C=5, cache_size=cache_size, dtype=dtype, device=device).fit(x, y)
    peer = sklearn.svm.SVC(C=5).fit(x, y)
    objectives = [dual_objectives(m, found.kernel_["gamma"], device) for m in (found, peer)]
    np.testing.assert_allclose(*objectives, rtol=1e-5)
    assert np.mean(found.predict(x) == peer.predict(x)) > 0.995


def test_pairs_that_do_not_fit_together_go_in_groups(device, monkeypatch):
    x, y = blobs(260, classes=9)
    y = np.minimum(y, 6)
    monkeypatch.setattr(plan, "_MOST_PROBLEMS", 4)
    found, peer = both(x, y, device)
    assert distance(found.decision_function(FRESH), peer.decision_function(FRESH)) < 1e-5


@pytest.mark.gpu
def test_max_memory_bounds_the_fit():
    x, y = blobs(30_000, 20, 2)
    torch.cuda.reset_peak_memory_stats()
    before, model = torch.cuda.memory_allocated(), wf.SVC(max_memory="100MB").fit(x, y)
    assert torch.cuda.max_memory_allocated() - before < 1e8
    assert optimality_gap(model, x, y, "cuda") < 1.01e-3


def test_too_small_a_budget_is_refused(device):
    with pytest.raises(MemoryError, match=r"max_memory is 1\.0 KB"):
        wf.SVC(max_memory=1000, device=device).fit(*blobs(100))
    with pytest.raises(MemoryError, match=r"max_memory is 1\.0 GB"):  # before any copy
        wf.SVC(max_memory="1GB", device=device).fit(np.broadcast_to(1.0, (2, 10**12)), [0, 1])


def test_a_huge_c_on_overlapping_classes(device):
    x, y = blobs(120, 2, 2, spread=2)
    found, peer = both(x.astype(np.float32), y, device, C=1e5, tol=1e-3)
    objectives = [dual_objectives(m, found.kernel_["gamma"], device) for m in (found, peer)]
    np.testing.assert_allclose(*objectives, rtol=1e-3)


@pytest.mark.parametrize("options", [{"gamma": 1e5}, {"kernel": "linear", "C": 1e-4}])
def test_float32_gives_way_where_it_would_be_wrong(options, device):
    x, y = blobs(90)
    x = (100 * x + 1e4).astype(np.float32)
    found = wf.SVC(**options, tol=1e-6, device=device).fit(x, y)
    peer = sklearn.svm.SVC(**options, tol=1e-6).fit(x - np.float32(1e4), y)
    assert distance(found.decision_function(x), peer.decision_function(x - np.float32(1e4))) < 1e-4


def test_max_iter_warns(device):
    with pytest.warns(ConvergenceWarning, match="after 5 steps"):
        model = wf.SVC(max_iter=5, device=device).fit(*blobs(100))
    assert (model.n_iter_.tolist(), model.fit_status_) == ([5] * 3, 1)


def test_samples_and_classes_of_no_weight_are_left_out(device):
    x, y = blobs(160, classes=4)
    kept = (y != 1) & (np.arange(160) % 3 > 0)
    found = wf.SVC(gamma=0.1, tol=1e-7, device=device).fit(x, y, kept)
    peer = sklearn.svm.SVC(gamma=0.1, tol=1e-7).fit(x[kept], y[kept])
    assert (found.support_ == np.flatnonzero(kept)[peer.support_]).all()
    assert (found.predict(FRESH) == peer.predict(FRESH)).all()
    with pytest.raises(ValueError, match="fewer than 2 classes have samples with a weight"):
        found.fit(x, y, y == 1)


def test_equal_samples_of_different_classes(device):
    found, peer = both(np.ones((7, 5)), np.arange(7) % 2, device)
    assert distance(found.decision_function(FRESH), peer.decision_function(FRESH)) < 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 0}, "C must be above 0"),
        ({"kernel": "cosine"}, "kernel must be 'linear'"),
        ({"kernel": "precomputed"}, "must be a square matrix"),
        ({"probability": "yes"}, "probability must be False or True"),
        ({"gamma": "big"}, "gamma must be 'scale', 'auto' or a number"),
        ({"coef0": np.nan}, "coef0 must be a finite number"),
        ({"class_weight": {7: 1}}, r"class_weight has \[7\]"),
        ({"class_weight": [1, 2, 3]}, "class_weight must be None, 'balanced' or a dict"),
        ({"decision_function_shape": "ovo", "break_ties": True}, "break_ties must be False"),
        ({"kernel": "poly", "gamma": 1e200}, "the kernel overflows"),
    ],
)
def test_bad_options(options, message, device):
    with pytest.raises(ValueError, match=message):
        wf.SVC(**options, device=device).fit(*blobs(30)).predict(FRESH)
