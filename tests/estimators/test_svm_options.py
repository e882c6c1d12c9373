"""Probabilities, kernels that the user gives, and hard margins."""

import pickle

import numpy as np
import pytest
import sklearn.svm
from scipy.spatial.distance import cdist
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict

import warpfit as wf
from tests.helpers import blobs, distance
from warpfit.solvers.svm import plan

pytestmark = pytest.mark.filterwarnings("ignore:.*(probability|prob[AB]_).*:FutureWarning")
NAMES = np.array(["pear", "apple", "fig", "date"])


def with_probabilities(x, y, device, weights=None, **options):
    options |= {"probability": True, "random_state": 4, "tol": 1e-6}
    models = wf.SVC(**options, device=device), sklearn.svm.SVC(**options)
    return [model.fit(x, y, sample_weight=weights) for model in models]


@pytest.mark.parametrize(
    ("count", "classes", "options"),
    [
        (150, 2, {}),
        (203, 4, {"kernel": "linear", "class_weight": {"fig": 3}}),
        (1300, 2, {"cache_size": 2}),
        (1700, 3, {"C": 5}),
    ],
)
def test_the_same_seed_gives_scikit_learns_probabilities(count, classes, options, device):
    x, y = blobs(count + 300, classes=classes, spread=1.5)
    y, weights = NAMES[y], np.linspace(0.5, 2, count)
    found, peer = with_probabilities(x[300:], y[300:], device, weights, **options)
    np.testing.assert_allclose([found.probA_, found.probB_], [peer.probA_, peer.probB_], atol=1e-3)
    chances, expected = found.predict_proba(x[:300]), peer.predict_proba(x[:300])
    np.testing.assert_allclose(chances, expected, atol=0.01)  # LIBSVM couples them roughly
    np.testing.assert_allclose(chances.sum(1), 1)
    np.testing.assert_allclose(found.predict_log_proba(x[:300]), np.log(chances))
    assert log_loss(y[:300], chances) == pytest.approx(log_loss(y[:300], expected), rel=0.01)
    assert distance(found.decision_function(x), peer.decision_function(x)) < 1e-4


def test_folds_that_lack_a_class_and_pairs_in_groups(device, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_PROBLEMS", 12)
    x, y = blobs(40, classes=2)
    y[:2] = 2, 3  # with one sample each
    found, peer = with_probabilities(x, y, device)
    np.testing.assert_allclose([found.probA_, found.probB_], [peer.probA_, peer.probB_], atol=1e-3)


def test_a_class_of_no_weight_has_no_chance(device):
    x, y = blobs(160, classes=4)
    options = {"probability": True, "random_state": 0, "gamma": 0.1, "tol": 1e-6, "device": device}
    chances = wf.SVC(**options).fit(x, y, y != 1).predict_proba(x)
    without = wf.SVC(**options).fit(x[y != 1], y[y != 1]).predict_proba(x)
    np.testing.assert_allclose(chances, np.insert(without, 1, 0, axis=1), atol=1e-9)


def test_probabilities_need_their_option_and_are_saved(tmp_path):
    x, y = blobs(60)
    model = wf.SVC().fit(x, y)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="fitted with probability=False"):
        model.set_params(probability=True).predict_proba(x)
    wf.save(model.fit(x, y), tmp_path / "model")
    assert (wf.load(tmp_path / "model").predict_proba(x) == model.predict_proba(x)).all()
    assert not hasattr(wf.SVC(**sklearn.svm.SVC().get_params()).fit(x, y), "predict_proba")


@pytest.mark.parametrize("classes", [2, 3])
def test_scikit_learn_calibrates_it_as_it_does_its_own(classes, device):
    x, y = blobs(150, classes=classes, spread=1.5)
    found, expected = (
        CalibratedClassifierCV(model, ensemble=False).fit(x, NAMES[y]).predict_proba(x)
        for model in (wf.SVC(tol=1e-6, device=device), sklearn.svm.SVC(tol=1e-6))
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def laplacian(a, b):
    return np.exp(-cdist(a, b, "cityblock") / 9)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize(("count", "cache_size"), [(100, None), (1700, 1)])
def test_precomputed_and_callable_kernels(name, count, cache_size, device, tmp_path):
    (x, y), fresh = blobs(count), blobs(37)[0] + 0.1
    method = "predict" if name == "SVR" else "decision_function"
    options = {"tol": 1e-6, "cache_size": cache_size, "device": device}
    peer = getattr(sklearn.svm, name)(kernel=laplacian, tol=1e-6).fit(x, y)
    called = getattr(wf, name)(kernel=laplacian, **options).fit(x, y)
    given = getattr(wf, name)(kernel="precomputed", **options).fit(laplacian(x, x), y)
    wf.save(given, tmp_path / "model")
    cases = [
        (pickle.loads(pickle.dumps(called)), fresh),
        (wf.load(tmp_path / "model"), laplacian(fresh, x)),
    ]
    for model, new in cases:
        assert distance(getattr(model, method)(new), getattr(peer, method)(fresh)) < 1e-4
        assert model.support_vectors_.shape == (0, 0)
    with pytest.raises(TypeError, match="function cannot be saved"):
        wf.save(called, tmp_path / "model")


def test_cross_validation_cuts_a_precomputed_kernel_both_ways(device):
    x, y = blobs(90, spread=1.5)
    found, expected = (
        cross_val_predict(model, laplacian(x, x), y, cv=3)
        for model in (
            wf.SVC(kernel="precomputed", device=device),
            sklearn.svm.SVC(kernel="precomputed"),
        )
    )
    assert (found == expected).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_hard_margin(dtype, device):
    x, y = blobs(90, classes=2, spread=0.2)
    weights = np.arange(90) > 0
    model = wf.SVC(C=np.inf, kernel="linear", tol=1e-6, dtype=dtype, device=device).fit(
        x, y, weights
    )
    assert (model.decision_function(x) * (2 * y - 1))[1:].min() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_hard_margin_between_equal_samples_warns(kernel, device):
    x, y = blobs(30, classes=2)
    with pytest.warns(ConvergenceWarning, match="lower C"):
        wf.SVC(C=np.inf, kernel=kernel, max_iter=999, device=device).fit(
            np.r_[x, x], np.r_[y, 1 - y]
        )
