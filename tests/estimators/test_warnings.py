"""An estimator's warnings point at the caller's line, however it is called."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import warpfit as wf
from warpfit.estimators.table import TableModel

RNG = np.random.default_rng(0)
X, Y = RNG.random((60, 6)), np.arange(60) % 2
TIGHT = (1e4 * Y[:, None] + X).astype(np.float32)
WILD = {"visible": "gaussian", "solver": "sgd", "momentum": 0, "n_iter": 2}

# The model, its data, and what it warns of.
IN_FIT = [
    (wf.KMeans(5), np.ones((60, 6)), ConvergenceWarning, "clusters have samples"),
    (wf.KMeans(4), TIGHT, UserWarning, "too tight"),
    (wf.SVC(max_iter=2), X, ConvergenceWarning, "short of tol"),
    (wf.MLPClassifier(3, max_iter=2), X, ConvergenceWarning, "did not converge"),
    (wf.MLPRegressor(3, max_iter=2, solver="lbfgs"), X, ConvergenceWarning, "did not converge"),
    (
        wf.MLPRegressor(3, max_iter=2, tol=0, learning_rate_init=30),
        *(X, ConvergenceWarning, "diverged"),
    ),
    (wf.MBPClassifier(3, max_iter=2), X, ConvergenceWarning, "did not converge"),
    (wf.MBPRegressor(3, max_iter=2), X, ConvergenceWarning, "did not converge"),
    (wf.MBPSearch(2, max_iter=2), X, ConvergenceWarning, "did not converge"),
    (wf.RBM(3, learning_rate=3, **WILD), X, ConvergenceWarning, "diverged"),
    (wf.DBN(3, learning_rate=3, **WILD), X, ConvergenceWarning, "diverged"),
    (
        wf.DenoisingAutoencoder(3, activation="tanh", learning_rate=3, **WILD),
        *(X, ConvergenceWarning, "diverged"),
    ),
    (wf.NMF(2, max_iter=2), X, ConvergenceWarning, "did not converge"),
    (wf.SemiSupervisedNMF(2, max_iter=2), X, ConvergenceWarning, "did not converge"),
]
# The model, its method, the new data, and what it warns of.
AFTER_FIT = [
    (wf.RBM(3, n_iter=1), "transform", 9 * X, "learnt from 0 to 1"),
    (wf.DBN(3, n_iter=1), "transform", 9 * X, "learnt from 0 to 1"),
    (wf.RBM(3, n_iter=1), "score_samples", 9 * X, "learnt from 0 to 1"),
    (wf.DenoisingAutoencoder(3, n_iter=1), "transform", 9 * X, "learnt from 0 to 1"),
    (wf.MBPRegressor(3, max_iter=2, tol=0), "predict", np.nan * X, "means stand in"),
    (wf.MBPSearch(2, max_iter=2, tol=0), "predict_proba", np.nan * X, "means stand in"),
]


def name_of(case):
    return type(case[0]).__name__


@pytest.fixture(params=["alone", "in a pipeline"])
def wrap(request):
    def wrapped(model):
        model = clone(model).set_params(random_state=0, device="cpu")
        return model if request.param == "alone" else make_pipeline(FunctionTransformer(), model)

    return wrapped


def assert_warns_here(category, words, method, *arguments):
    with pytest.warns(category, match=words) as caught:
        method(*arguments)
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize("case", IN_FIT, ids=name_of)
def test_warnings_of_a_fit(case, wrap):
    model, x, category, words = case
    for name in ("fit", "fit_transform", "fit_predict"):
        if hasattr(model, name):
            assert_warns_here(category, words, getattr(wrap(model), name), x, Y)


def test_a_warning_from_an_early_step_of_a_pipeline():
    pipeline = make_pipeline(wf.RBM(3, learning_rate=3, random_state=0, **WILD), wf.SVC())
    assert_warns_here(ConvergenceWarning, "diverged", pipeline.fit, X, Y)


@pytest.mark.parametrize("case", AFTER_FIT, ids=name_of)
def test_warnings_of_new_data(case, wrap):
    model, method, x, words = case
    assert_warns_here(UserWarning, words, getattr(wrap(model).fit(X, Y), method), x)


@pytest.mark.parametrize("model", [wf.SVC(), wf.RBFClassifier(4)], ids=repr)
def test_the_warning_of_labels_in_a_column(model, wrap):
    assert_warns_here(DataConversionWarning, "column-vector y", wrap(model).fit, X, Y[:, None])


def test_the_warning_of_a_text_that_training_did_not_see():
    model = TableModel.fitted(wf.SVC(), pd.DataFrame({"a": [*"pqpq"]}), pd.Series([*"xyxy"]))
    assert_warns_here(UserWarning, "did not see", model.predict, pd.DataFrame({"a": ["r"]}))
