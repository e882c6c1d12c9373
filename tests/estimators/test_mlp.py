import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn
import torch
from packaging.version import Version
from sklearn import neural_network as scikit
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import warpfit as wf
from tests.helpers import distance

pytestmark = pytest.mark.filterwarnings("ignore:.*converge:sklearn.exceptions.ConvergenceWarning")

DIGITS, LABELS = load_digits(return_X_y=True)
X, Y = DIGITS[:230] / 16, LABELS[:230]
NUMBERS = np.stack([X[:, 20] - X[:, 42] ** 2, np.sin(3 * X[:, 36])], 1)
TARGETS = {
    "ten classes": ("MLPClassifier", Y),
    "two classes": ("MLPClassifier", np.array(["odd", "even"])[(Y % 2 == 0) * 1]),
    "several labels": ("MLPClassifier", np.stack([Y % 2, Y > 4, Y % 3 == 0], 1) * 1),
    "one number": ("MLPRegressor", NUMBERS[:, 0]),
    "two numbers": ("MLPRegressor", NUMBERS),
}


def twins(kind, device, **options):
    options = {"hidden_layer_sizes": (17, 9), "max_iter": 4, "random_state": 3} | options
    ours = getattr(wf, kind)(dtype="float64", device=device, **options)
    return ours, getattr(scikit, kind)(**options)


def assert_same(ours, theirs, limit=1e-8):
    assert ours.loss_curve_ == pytest.approx(theirs.loss_curve_, rel=limit)
    pairs = zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True)
    assert all(distance(*pair) < limit for pair in pairs)
    for name in ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize("kind", ["MLPClassifier", "MLPRegressor"])
def test_it_has_every_parameter_of_scikit_learn_with_its_default(kind):
    assert getattr(scikit, kind)().get_params().items() <= getattr(wf, kind)().get_params().items()


@pytest.mark.parametrize("name", TARGETS)
def test_a_fit_in_float64_is_scikit_learns(name, device):
    kind, y = TARGETS[name]
    weights = np.linspace(0, 3, len(X))
    ours, theirs = (m.fit(X, y, sample_weight=weights) for m in twins(kind, device, batch_size=32))
    assert_same(ours, theirs)
    if kind == "MLPRegressor":
        assert distance(ours.predict(X), theirs.predict(X)) < 1e-8
    else:
        assert ours.predict(X).tolist() == theirs.predict(X).tolist()
        assert distance(ours.predict_proba(X), theirs.predict_proba(X)) < 1e-8
        assert distance(ours.predict_log_proba(X), theirs.predict_log_proba(X)) < 1e-8


SGD = {"solver": "sgd", "learning_rate_init": 0.05}


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "logistic", "alpha": 0.5, "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3},
        {"activation": "identity", "hidden_layer_sizes": 5, "shuffle": False},
        {"hidden_layer_sizes": ()},
        {"batch_size": 1, "max_iter": 1, "activation": "tanh"},
        {"tol": 0.02, "n_iter_no_change": 2, "max_iter": 50},
        SGD | {"nesterovs_momentum": False, "momentum": 0.5},
        SGD | {"learning_rate": "invscaling", "power_t": 0.3},
        SGD | {"learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 1, "max_iter": 50},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_scikit_learn(options, device):
    assert_same(*(model.fit(X, Y) for model in twins("MLPClassifier", device, **options)))


def test_one_batch_with_repeated_samples_is_scikit_learns_too(device):
    rows = np.arange(90) % 60
    models = twins("MLPClassifier", device, **SGD, learning_rate="invscaling")
    assert_same(*(model.fit(X[rows], Y[rows]) for model in models))


@pytest.mark.parametrize("name", TARGETS)
def test_early_stopping_keeps_the_weights_that_scikit_learn_keeps(name, device):
    kind, y = TARGETS[name]
    if y.dtype.kind in "OU" and Version(sklearn.__version__) < Version("1.8"):
        pytest.skip("scikit-learn itself fails on classes of text")
    options = {"early_stopping": True, "n_iter_no_change": 2, "max_iter": 60, "tol": 1e-3}
    ours, theirs = (m.fit(X, y) for m in twins(kind, device, learning_rate_init=0.03, **options))
    assert_same(ours, theirs, 1e-6)
    assert ours.validation_scores_ == pytest.approx(theirs.validation_scores_)
    assert ours.best_validation_score_ == max(ours.validation_scores_)
    assert ours.n_iter_ < 60


def test_a_constant_target_scores_as_in_scikit_learn():
    y = np.column_stack([NUMBERS, np.ones(len(X))])
    ours, theirs = (m.fit(X, y) for m in twins("MLPRegressor", "cpu", early_stopping=True))
    assert ours.validation_scores_ == pytest.approx(theirs.validation_scores_)


def test_poisson_regression_predicts_the_mean(device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 2))
    mean = np.exp(1 + 0.5 * x[:, 0])
    model = wf.MLPRegressor((), loss="poisson", solver="lbfgs", random_state=0, device=device)
    assert distance(model.fit(x, rng.poisson(mean)).predict(x), mean) < 0.03


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_and_warm_start_carry_on_as_in_scikit_learn(solver, device):
    models = twins("MLPClassifier", device, solver=solver, warm_start=True)
    for model in models:
        model.set_params(warm_start=False).partial_fit(X[:1], Y[:1], classes=np.arange(10))
        model.partial_fit(X[Y != 3], Y[Y != 3]).partial_fit(X[:50], Y[:50])
    assert_same(*models)
    assert_same(*(model.set_params(warm_start=True).fit(X, Y) for model in models))


def test_lbfgs_reaches_scikit_learns_optimum(device):
    options = {"solver": "lbfgs", "hidden_layer_sizes": (), "alpha": 1.0, "max_iter": 300}
    ours, theirs = (model.fit(X, Y) for model in twins("MLPClassifier", device, **options))
    assert ours.loss_ == pytest.approx(theirs.loss_, rel=1e-4) == ours.loss_curve_[-1]
    assert not hasattr(ours, "partial_fit")


WORDS = sp.csr_array(np.hstack([X * (X > 0.9), np.zeros((len(X), 20))]))


@pytest.mark.parametrize("name", TARGETS)
def test_a_sparse_fit_is_scikit_learns(name, device):
    kind, y = TARGETS[name]
    weights, models = np.linspace(0, 3, len(X)), twins(kind, device, batch_size=32, alpha=0.1)
    ours, theirs = (model.fit(WORDS, y, sample_weight=weights) for model in models)
    assert ours._samples(WORDS).stays_sparse
    assert_same(ours, theirs)
    method = "predict" if kind == "MLPRegressor" else "predict_proba"
    expected = getattr(theirs, method)(WORDS)
    for x in (WORDS, WORDS.tocoo(), torch.tensor(WORDS.toarray(), device=device).to_sparse()):
        assert distance(getattr(ours, method)(x), expected) < 1e-8


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.2},
        {"early_stopping": True},
        {"solver": "lbfgs"},
        {"hidden_layer_sizes": ()},
        SGD | {"batch_size": 1, "max_iter": 1},
        {"pretrain": [None, "rbm"], "pretrain_iter": 1},
    ],
    ids=str,
)
def test_sparse_and_dense_input_give_the_same_model(options, device):
    model = twins("MLPClassifier", device)[0].set_params(**options)
    assert_same(clone(model).fit(WORDS, Y), model.fit(WORDS.toarray(), Y))


def test_training_carries_on_from_sparse_to_dense_input_and_back(device, tmp_path):
    ours, theirs = twins("MLPRegressor", device)
    for x in (WORDS, WORDS, WORDS.toarray(), WORDS):
        wf.save(ours.partial_fit(x, Y), tmp_path / "model.safetensors")
        assert_same(ours := wf.load(tmp_path / "model.safetensors"), theirs.partial_fit(x, Y))
    assert_same(*(m.set_params(warm_start=True).fit(WORDS, Y) for m in (ours, theirs)))


def test_a_weight_is_a_repeat_of_a_sparse_row_to_the_last_bit(device):
    model = wf.MLPClassifier(5, max_iter=5, random_state=0, device=device)
    counts = np.arange(40) % 3
    rows = np.repeat(np.arange(40), counts)[::-1]
    weighted = clone(model).fit(WORDS[:40], Y[:40] % 2, counts)
    assert (weighted.coefs_[0] == model.fit(WORDS[rows], Y[rows] % 2).coefs_[0]).all()


@pytest.mark.parametrize("pretrain", ["rbm", "autoencoder"])
def test_pretraining_takes_any_mixture_of_sparse_and_dense_rows(pretrain, device):
    model, _ = twins("MLPClassifier", device, max_iter=1)
    model.set_params(pretrain=pretrain, pretrain_iter=1)
    x, more = WORDS[:60], WORDS[60:100]
    model.fit(x.toarray(), Y[:60], more.toarray())
    for first, second in [(x, more), (x, more.toarray()), (x.toarray(), more)]:
        assert_same(clone(model).fit(first, Y[:60], second), model)


def test_sparse_data_that_would_not_fit_dense(device):
    count = 200_000
    x = sp.eye_array(count, format="csr")
    model = wf.MLPRegressor((), solver="sgd", batch_size=count, max_iter=1, device=device)
    found = model.fit(x, np.ones(count)).predict(x)
    assert distance(found, model.coefs_[0][:, 0] + model.intercepts_[0]) < 1e-6


def test_the_memory_check_counts_the_vectors_of_lbfgs(monkeypatch):
    monkeypatch.setattr("warpfit.runtime.memory.free_memory", lambda: 10**8)
    x, model = sp.eye_array(9, 20_000), wf.MLPRegressor(30, max_iter=1, device="cpu")
    assert model.fit(x, Y[:9]).n_iter_ == 1
    with pytest.raises(MemoryError, match=r"at least 1\d\d.* MB.*solver='adam'"):
        model.set_params(solver="lbfgs").fit(x, Y[:9])


@pytest.mark.parametrize("kind", ["MLPClassifier", "MLPRegressor"])
def test_prediction_names_what_is_wrong_with_sparse_input(kind):
    model = getattr(wf, kind)(3, max_iter=1, device="cpu").fit(WORDS, Y)
    for part, value, message in [
        ("data", np.nan, "has NaN"),
        ("indices", 84, "malformed"),
        ("indices", -1, "malformed"),
        ("indptr", 10**6, "malformed"),
    ]:
        getattr(x := WORDS.copy(), part)[5] = value
        with pytest.raises(ValueError, match=message):
            model.predict(x)


def test_float32_input_is_predicted_in_blocks_as_float64_is(monkeypatch):
    model = wf.MLPClassifier(7, activation="tanh", max_iter=1, device="cpu").fit(WORDS, Y)
    expected = model.predict_proba(torch.tensor(WORDS.toarray()))
    monkeypatch.setattr("warpfit.ops.layers.cpu.forward._CELLS_AT_ONCE", 1000)
    for x in (WORDS, WORDS.toarray()):
        assert distance(model.predict_proba(x.astype(np.float32)), expected) < 1e-6


def test_constructors_take_scikit_learns_order_and_sizes_first():
    assert wf.MLPClassifier((5,), "tanh").activation == "tanh"
    expected = wf.MLPRegressor(loss="poisson", hidden_layer_sizes=(5,), activation="tanh")
    for model in (
        wf.MLPRegressor("poisson", (5,), "tanh"),
        wf.MLPRegressor("poisson", hidden_layer_sizes=(5,), activation="tanh"),
        wf.MLPRegressor((5,), "tanh", loss="poisson"),
    ):
        for copy in (model, clone(model), pickle.loads(pickle.dumps(model))):
            assert copy.get_params() == expected.get_params()
    assert wf.MLPRegressor(5).loss == "squared_error"


def test_methods_take_weights_or_classes_third():
    weights, classes = np.linspace(0, 3, len(X)), np.arange(10)
    ours, theirs = twins("MLPClassifier", "cpu")
    for _ in range(2):
        theirs.partial_fit(X, Y, sample_weight=weights, classes=classes)
    for arguments, names in [
        ((weights, classes), {}),
        ((weights,), {"classes": classes}),
        ((classes,), {"sample_weight": weights}),
    ]:
        ours = clone(ours).partial_fit(X, Y, *arguments, **names)
        assert_same(ours.partial_fit(X, Y, weights), theirs)
    for third in (classes, Y):
        assert_same(ours.partial_fit(X, Y, third), theirs.partial_fit(X, Y))
    with pytest.warns(UserWarning, match="pass them as sample_weight="):
        ours.partial_fit(X, Y, Y[::-1])
    ours, theirs = twins("MLPRegressor", "cpu")
    assert_same(ours.partial_fit(X, Y, weights), theirs.partial_fit(X, Y, sample_weight=weights))


def test_string_labels_that_first_appear_out_of_order(device):
    names = np.array(["zero", "one", "two"])
    x, y = X[Y < 3], names[Y[Y < 3]]
    model = wf.MLPClassifier(20, learning_rate_init=0.02, max_iter=40, device=device).fit(x, y)
    assert model.classes_.tolist() == ["one", "two", "zero"]
    assert (model.classes_[model.predict_proba(x).argmax(1)] == y).all()


# The labels get one step at a rate of nothing, so the layers are as pre-training left them.
FROZEN = {"max_iter": 1, "learning_rate_init": 1e-30, "random_state": 0}


@pytest.mark.parametrize(
    ("pretrain", "activation", "shift"),
    [
        ("rbm", "relu", 0),
        ("autoencoder", "relu", -5),
        (["autoencoder", "rbm"], ["tanh", "identity"], 0),
        (["rbm", None], "logistic", -5),
    ],
    ids=str,
)
def test_pretraining_keeps_more_of_the_input_than_a_random_start(
    pretrain, activation, shift, device
):
    x = DIGITS[:600] / 16 + shift

    def unexplained(**options):
        model = wf.MLPClassifier((24, 12), activation=activation, device=device, **FROZEN)
        network = model.set_params(**options).fit(x, LABELS[:600]).to_torch()
        top = network[:4](torch.tensor(x).float()).numpy(force=True)
        features = np.column_stack([top, np.ones(len(x))])
        return np.linalg.norm(x - features @ np.linalg.lstsq(features, x)[0])

    assert unexplained(pretrain=pretrain, pretrain_iter=10) < 0.97 * unexplained()


def test_unlabelled_rows_join_the_pretraining(device):
    def first_layer(x, y, *more):
        model = wf.MLPRegressor(8, pretrain="rbm", pretrain_iter=1, device=device, **FROZEN)
        return model.fit(x, y, *more).coefs_[0]

    assert distance(first_layer(X[:30], Y[:30], X[30:]), first_layer(X, Y)) < 1e-6


def test_dropout_acts_in_training_alone(device):
    options = {"max_iter": 30, "learning_rate_init": 0.01, "random_state": 0, "device": device}
    plain, dropped = (wf.MLPClassifier(40, dropout=p, **options).fit(X, Y) for p in (0, 0.5))
    assert dropped.loss_ > 2 * plain.loss_
    assert dropped.score(X, Y) > 0.95
    assert (dropped.predict_proba(X) == dropped.predict_proba(X)).all()


def test_to_torch_gives_a_plain_copy_and_draws_nothing():
    model = wf.MLPClassifier((9, 7), activation=["relu", "logistic"], dropout=0.1, max_iter=2).fit(
        X, Y
    )
    state, before = torch.get_rng_state(), model.predict_proba(X)
    network = model.to_torch()
    assert torch.get_rng_state().equal(state)
    assert all(type(part).__module__.startswith("torch.") for part in network.modules())
    scores = network(torch.tensor(X).float())
    assert distance(scores.softmax(1), before) < 1e-6
    scores.sum().backward()
    torch.optim.SGD(network.parameters(), 1.0).step()
    assert (model.predict_proba(X) == before).all()


@pytest.mark.parametrize("batch_size", [1, 50])
def test_a_fit_that_overflows_names_the_learning_rate_and_changes_nothing(batch_size, device):
    model = wf.MLPRegressor(10, max_iter=5, random_state=0, device=device).fit(X, Y)
    before = model.predict(X), model.loss_curve_.copy()
    model.set_params(
        solver="sgd", learning_rate_init=50, batch_size=batch_size, activation="identity"
    )
    with pytest.raises(ValueError, match=r"diverged in epoch \d.*learning_rate_init=50"):
        model.fit(DIGITS[:230, :60], Y)
    assert (model.predict(X) == before[0]).all()
    assert model.loss_curve_ == before[1]


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_a_fit_that_blows_up_but_stays_finite_says_so(solver, device):
    model = wf.MLPClassifier(30, solver=solver, learning_rate_init=30, batch_size=20, device=device)
    with pytest.warns(ConvergenceWarning, match="diverged.*learning_rate_init=30"):
        model.set_params(max_iter=20, random_state=0).fit(X, Y)


def test_training_that_blows_up_later_says_so():
    model = wf.MLPRegressor(8, solver="sgd", warm_start=True, max_iter=20, random_state=0).fit(X, Y)
    with pytest.warns(ConvergenceWarning, match="diverged.*learning_rate_init=3"):
        model.set_params(learning_rate_init=3, max_iter=2, tol=0).fit(X, Y)


def test_lbfgs_that_overflows_has_not_converged():
    with pytest.warns(ConvergenceWarning, match="scale the data"):
        wf.MLPRegressor(solver="lbfgs", loss="poisson", random_state=0).fit(
            *load_wine(return_X_y=True)
        )


def test_a_decayed_rate_ends_with_its_schedule():
    options = {"solver": "sgd", "learning_rate": "invscaling", "max_iter": 2, "random_state": 0}
    model = (
        wf.MLPClassifier(8, **options).fit(X, Y).set_params(solver="adam", learning_rate_init=0.01)
    )
    before = model.coefs_[0]
    assert abs(model.partial_fit(X, Y).coefs_[0] - before).max() > 0.01


def test_an_epsilon_below_float32(device):
    model = wf.MLPRegressor(5, epsilon=1e-50, batch_size=1, max_iter=1, device=device)
    assert np.isfinite(model.fit(X[:20], Y[:20]).loss_)


def test_pretraining_suits_values_that_are_far_from_binary(device):
    x, y = load_iris(return_X_y=True)
    model = wf.MLPClassifier(
        (32, 32), pretrain="rbm", pretrain_iter=40, random_state=0, device=device
    )
    assert model.fit(x / 10, y).score(x / 10, y) > 0.9


@pytest.mark.parametrize("classes", [{1, 0}, np.array([0, 1], object)], ids=str)
def test_classes_keep_their_type(classes):
    assert wf.MLPClassifier(3).partial_fit(X, Y % 2, classes).classes_.dtype == int


def test_only_a_fit_that_meets_its_limit_warns():
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        wf.MLPClassifier(5, max_iter=2).fit(X, Y)
    with warnings.catch_warnings(action="error"):
        wf.MLPClassifier(5, max_iter=2, tol=0).fit(X, Y).partial_fit(X, Y)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"hidden_layer_sizes": (5, 0)}, {}, "hidden_layer_sizes must be at least 1"),
        ({"activation": "gelu"}, {}, "activation must be 'identity'"),
        ({"activation": ["relu"] * 2}, {}, "2 choices, but there are 1 hidden"),
        ({"pretrain": "dbn"}, {}, "pretrain must be None, 'rbm', 'autoencoder' or a list"),
        ({"dropout": 1}, {}, "dropout must be from 0 to below 1"),
        ({"dropout": 0.1, "solver": "lbfgs"}, {}, "cannot take dropout"),
        ({"learning_rate": 0.1}, {}, "learning_rate must be 'constant'"),
        ({"learning_rate_init": 0}, {}, "learning_rate_init must be above 0"),
        ({"batch_size": "all"}, {}, "batch_size must be 'auto' or a number"),
        ({"early_stopping": True, "validation_fraction": 0}, {}, "needs 2 samples to validate"),
        ({}, {"X_unlabeled": X}, "Set pretrain="),
        ({"pretrain": "rbm"}, {"X_unlabeled": X[:, :5]}, "X_unlabeled has 5 features"),
        ({"pretrain": "rbm"}, {"X_unlabeled": X * np.nan}, r"X_unlabeled has NaN at \[0, 0\]"),
        ({}, {"y": Y[:7]}, "230 and 7"),
        ({}, {"y": [None, *"a" * 229]}, "missing label in row 0"),
        ({}, {"y": Y + 0.5}, "continuous"),
        ({}, {"y": np.stack([Y, Y], 1)}, "only 0 and 1"),
        ({}, {"sample_weight": -np.ones(230)}, "no negative weight"),
    ],
)
def test_bad_input_is_named_and_leaves_no_model(options, arguments, message):
    model = wf.MLPClassifier(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": Y} | arguments)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_partial_fit_refuses_what_does_not_suit_the_model():
    with pytest.raises(ValueError, match="classes must be passed"):
        wf.MLPClassifier().partial_fit(X, Y)
    model = wf.MLPClassifier(5).partial_fit(X, Y, np.arange(10))
    with pytest.raises(ValueError, match=r"\[10\], which are not among the classes"):
        model.partial_fit(X, Y + 1)
    with pytest.raises(ValueError, match="cannot change"):
        model.set_params(hidden_layer_sizes=6).partial_fit(X, Y)
    with pytest.raises(ValueError, match="y has 2 columns, but the model has 1"):
        wf.MLPRegressor(5).partial_fit(X, Y).partial_fit(X, NUMBERS)


@pytest.mark.gpu
@pytest.mark.parametrize("pretrain", [None, "rbm", "autoencoder"])
def test_mnist(pretrain, data):
    mnist = np.load(data / "images/mnist.npz")
    train, test = (mnist[name].reshape(-1, 784) / 255 for name in ("x_train", "x_test"))
    model = wf.MLPClassifier(
        (512, 256), dropout=0.3, max_iter=40, pretrain=pretrain, random_state=0
    )
    assert model.fit(train, mnist["y_train"]).score(test, mnist["y_test"]) >= 0.982
