import numpy as np
import pytest
import sklearn.svm
from sklearn.exceptions import ConvergenceWarning

import warpfit as wf
from benchmarks.distance_peers import tube_objective
from tests.helpers import distance

FRESH = np.random.default_rng(1).standard_normal((200, 4))


def waves(count, noise=0.2):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, 4))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + noise * rng.standard_normal(count)


@pytest.mark.parametrize(
    "options",
    [
        {"C": 3},
        {"gamma": "auto", "epsilon": 0},
        {"kernel": "linear", "epsilon": 0.5},
        {"kernel": "poly", "degree": 2, "coef0": 1},
        {"kernel": "sigmoid", "gamma": 0.01, "coef0": -0.5},
    ],
    ids=lambda options: options.get("kernel", "rbf"),
)
def test_attributes_and_predictions_are_scikit_learns(options, device):
    (x, y), weights = waves(150), np.linspace(0.5, 2, 150)
    found = wf.SVR(**options, tol=1e-7, device=device).fit(x + 0.3, y + 5, weights)
    peer = sklearn.svm.SVR(**options, tol=1e-7).fit(x + 0.3, y + 5, weights)
    for name in ("support_", "n_support_", "support_vectors_", "shape_fit_"):
        np.testing.assert_array_equal(getattr(found, name), getattr(peer, name))
    for name in ("dual_coef_", "intercept_", "coef_"):
        assert hasattr(found, name) == hasattr(peer, name)
        if hasattr(peer, name):
            assert distance(getattr(found, name), getattr(peer, name)) < 2e-3
    assert distance(found.predict(FRESH), peer.predict(FRESH)) < 1e-5


@pytest.mark.parametrize(("dtype", "cache_size"), [("float32", None), ("float64", 1)])
def test_many_working_sets_reach_libsvms_objective(dtype, cache_size, device):
    x, y = waves(2500)
    found = wf.SVR(C=5, cache_size=cache_size, dtype=dtype, device=device).fit(x, y)
    models = found, sklearn.svm.SVR(C=5).fit(x, y)
    objectives = [tube_objective(model, y, found.kernel_["gamma"], device) for model in models]
    np.testing.assert_allclose(*objectives, rtol=1e-5)


def test_targets_far_from_zero_keep_their_digits(device):
    x, y = waves(200)
    near, far = (wf.SVR(tol=1e-6, dtype="float32", device=device).fit(x, y + c) for c in (0, 1e9))
    assert distance(far.predict(FRESH) - 1e9, near.predict(FRESH)) < 1e-4


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_tube_that_holds_every_target_gives_a_constant(kernel, device):
    x, y = waves(50)
    model = wf.SVR(kernel=kernel, epsilon=99, device=device).fit(x, y)
    assert model.support_vectors_.shape == (0, 4)
    assert model.predict(FRESH) == pytest.approx((y.min() + y.max()) / 2)


def test_an_infinite_c_keeps_every_error_in_the_tube(device):
    x, y = waves(80)
    model = wf.SVR(C=np.inf, gamma=1, tol=1e-6, device=device).fit(x, y)
    assert abs(model.predict(x) - y).max() == pytest.approx(0.1, abs=1e-5)


def test_samples_of_no_weight_are_left_out(device):
    (x, y), kept = waves(90), np.arange(90) % 3 > 0
    found = wf.SVR(gamma=0.3, tol=1e-7, device=device).fit(x, y, kept)
    peer = sklearn.svm.SVR(gamma=0.3, tol=1e-7).fit(x[kept], y[kept])
    assert (found.support_ == np.flatnonzero(kept)[peer.support_]).all()


def test_max_iter_warns(device):
    with pytest.warns(ConvergenceWarning, match="SVR stopped after 5 steps"):
        model = wf.SVR(max_iter=5, device=device).fit(*waves(100))
    assert (model.n_iter_, model.fit_status_) == (5, 1)


def test_bad_input():
    x, y = waves(20)
    with pytest.raises(ValueError, match="epsilon must be finite and not negative"):
        wf.SVR(epsilon=-1).fit(x, y)
    with pytest.raises(ValueError, match="y must have one value for each sample"):
        wf.SVR().fit(x, x)
