import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris, load_wine, make_blobs, make_regression
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_score

import warpfit as wf
from tests.helpers import distance
from warpfit.estimators.mbp.base import _held_out

X, Y = load_wine(return_X_y=True)
HOLED = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
QUICK = {"max_iter": 30, "early_stopping": False, "random_state": 0}


@pytest.mark.parametrize("x", [X, HOLED], ids=["complete", "missing"])
@pytest.mark.parametrize("selective", [True, False])
def test_it_classifies_unscaled_data(x, selective, device):
    model = wf.MBPClassifier(selective=selective, tol=1e-3, random_state=0, device=device)
    assert model.fit(x[::2], Y[::2]).score(x[1::2], Y[1::2]) > 0.85
    assert model.predict_proba(x).sum(1) == pytest.approx(1)
    assert (model.input_coefs_ is None, len(model.space_coefs_)) == (x is X, selective)


def test_a_regressor_works_in_the_targets_units(device):
    x = np.random.default_rng(0).uniform(-3, 3, (300, 2))
    y = np.stack([1e9 + 100 * np.sin(x[:, 0]), 1e-9 * x[:, 0] * x[:, 1]], 1)
    model = wf.MBPRegressor(tol=1e-3, random_state=0, device=device).fit(x[:200], y[:200])
    assert model.score(x[200:], y[200:]) > 0.97


def test_the_attributes_are_the_network_that_predicts():
    model = wf.MBPClassifier((5, 4), selective=[False, True], dtype="float64", **QUICK).fit(
        HOLED, Y
    )
    scaled = (HOLED - model.center_) / model.scale_
    assert (np.nanmin(scaled, 0), np.nanmax(scaled, 0)) == (pytest.approx(-1), pytest.approx(1))

    def layer(x, weights, bias):
        return 1 / (1 + np.exp(-x @ weights - bias))

    main, space = np.nan_to_num(
        np.tanh(model.input_coefs_[:, None] * scaled + model.input_intercepts_[:, None])
    )
    first, second, top = zip(model.coefs_, model.intercepts_, strict=True)
    importances = layer(space, model.space_coefs_[0], model.space_intercepts_[0])
    outputs = layer(layer(layer(main, *first), *second) * importances, *top)
    assert distance(model.predict_proba(HOLED), outputs / outputs.sum(1, keepdims=True)) < 1e-12
    assert ((outputs - np.eye(3)[Y]) ** 2).sum(1).mean() / 2 == pytest.approx(
        model.loss_curve_.min()
    )


def test_true_makes_the_first_layer_alone_selective():
    assert wf.MBPClassifier((5, 4, 3), **QUICK).fit(X, Y).selective_ == [True, False, False]


def test_restarts_hold_the_single_fit_and_keep_the_best(device):
    one, many = (
        wf.MBPClassifier(n_init=n, tol=1e-2, random_state=0, device=device).fit(HOLED, Y)
        for n in (1, 6)
    )
    assert many.init_losses_[0] == one.init_losses_[0] == one.validation_curve_.min()
    assert many.validation_curve_.min() == many.init_losses_.min() < one.init_losses_[0]


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**10, 2.0**66])
def test_the_unit_of_the_data_does_not_matter(scale, device):
    """Other scales would round the data, and the adaptive steps amplify that."""

    def predictions(factor):
        x, model = (HOLED * factor).astype(np.float32), wf.MBPRegressor(device=device, **QUICK)
        return model.fit(x, Y * factor).predict(x) / factor

    assert distance(predictions(scale), predictions(1)) < 1e-6


def test_nan_that_the_fit_never_saw_becomes_the_mean(device):
    model = wf.MBPClassifier(device=device, **QUICK).fit(X, Y)
    with pytest.warns(UserWarning, match="training means stand in"):
        found = model.predict_proba(HOLED)
    assert distance(found, model.predict_proba(np.where(np.isnan(HOLED), X.mean(0), X))) < 1e-5


def test_constant_and_empty_columns_and_rows(device):
    x = np.column_stack([X, np.full(len(X), 7.0), np.full(len(X), np.nan)])
    x[3] = np.nan
    model = wf.MBPClassifier(tol=1e-3, random_state=0, device=device).fit(
        np.ma.masked_invalid(x), Y
    )
    assert model.score(x, Y) > 0.95


@pytest.mark.parametrize(("x", "column"), [(X, 7.0), (HOLED, 7.0), (HOLED, np.nan)])
def test_a_feature_that_never_varied_is_ignored(x, column, device):
    model = wf.MBPClassifier(device=device, **QUICK).fit(np.insert(x, 2, column, axis=1), Y)
    before, after = (model.predict_proba(np.insert(x, 2, value, axis=1)) for value in (column, 90))
    assert (before == after).all()


def test_a_constant_target_is_predicted_exactly():
    y = np.column_stack([Y, np.full(len(Y), 1e-9)])
    assert (wf.MBPRegressor(**QUICK).fit(X, y).predict(X)[:, 1] == 1e-9).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_wide_networks_and_many_classes_learn(device):
    options = {"max_iter": 800, "random_state": 0, "device": device}
    x, y = make_blobs(1000, 20, centers=50, random_state=0)
    assert wf.MBPClassifier(64, **options).fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.95
    x, y = make_regression(1000, 60, random_state=0)
    assert wf.MBPRegressor(64, **options).fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.98


def test_a_small_search_still_varies_the_width():
    assert wf.MBPSearch(4, tol=1e-2, random_state=0).fit(X, Y).results_.width.nunique() == 4


def test_a_rare_class_stays_in_the_training_data():
    strata = np.repeat([2, 0, 1], [50, 1, 10])
    assert np.bincount(strata[_held_out(strata, 0.2, np.random.RandomState(0))]).tolist() == [
        0,
        2,
        10,
    ]
    assert np.bincount(strata[~_held_out(strata, 0.99, np.random.RandomState(0))]).tolist() == [
        1,
        1,
        1,
    ]


def test_reaching_the_limit_warns_only_with_early_stopping():
    with pytest.warns(ConvergenceWarning, match="did not converge in 5 iterations"):
        wf.MBPClassifier(max_iter=5).fit(X, Y)
    assert wf.MBPClassifier(**QUICK).fit(X, Y).n_iter_ == 30


def test_the_search_closes_in_on_its_best_network(device):
    x, y = load_iris(return_X_y=True)
    names = np.array(["c", "a", "b"])[y]
    search = wf.MBPSearch(
        14, n_generations=3, hidden_layer_sizes=(8, 5), tol=1e-2, random_state=4, device=device
    )
    table, best = search.fit(x, names).results_, search.best_estimator_
    assert table.groupby("generation").size().tolist() == [5, 5, 4]
    assert table.width[:5].tolist() == [3, 5, 8, 14, 24]
    ranked = table.sort_values(["f_score", "loss"], ascending=[False, True])
    assert table.width[7] == ranked[ranked.generation == 0].width.iloc[0]
    assert (search.best_index_, search.best_score_) == (ranked.index[0], ranked.f_score.iloc[0])
    assert (
        best.hidden_layer_sizes
        == (ranked.width.iloc[0], 5)
        == tuple(map(len, best.intercepts_[:2]))
    )
    held = _held_out(np.unique(names, return_inverse=True)[1], 0.2, np.random.RandomState(4))
    assert f1_score(names[held], search.predict(x[held]), average="macro") == pytest.approx(
        search.best_score_
    )


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (wf.MBPClassifier(selective=[True, True]), Y, "2 choices, but there are 1 hidden"),
        (wf.MBPClassifier(selective="yes"), Y, "selective must be False, True or a list"),
        (wf.MBPClassifier(n_init=0), Y, "n_init must be at least 1"),
        (wf.MBPClassifier(validation_fraction=0.001), Y, "leaves none to validate on"),
        (wf.MBPClassifier(), 0 * Y, "only 1 class"),
        (wf.MBPClassifier(), np.eye(3)[Y], "one class for each sample"),
        (wf.MBPRegressor(), HOLED[:, 0], "y contains NaN"),
        (wf.MBPSearch(0), Y, "n_networks must be at least 1"),
        (wf.MBPSearch(hidden_layer_sizes=()), Y, "at least one layer"),
    ],
)
def test_bad_input_is_named(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


@pytest.mark.gpu
def test_the_two_spirals_are_learnt_without_error(data):
    table = pd.read_csv(data / "tables/two_spirals.csv")
    y, model = table.pop("class"), wf.MBPClassifier((30, 10), max_iter=20_000, early_stopping=False)
    assert model.set_params(random_state=0).fit(table, y).score(table, y) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("name", "least"), [("sonar", 0.78), ("horse_colic", 0.8)])
def test_cross_validated_accuracy(name, least, data):
    table = pd.read_csv(data / f"tables/{name}.csv")
    y, x = table.pop("class"), table.filter(regex="^(?!outcome|lesion_|cp_data)")
    folds = [StratifiedKFold(10, shuffle=True, random_state=seed) for seed in range(3)]
    found = [
        cross_val_score(wf.MBPClassifier(random_state=cv.random_state), x, y, cv=cv) for cv in folds
    ]
    assert np.mean(found) >= least
