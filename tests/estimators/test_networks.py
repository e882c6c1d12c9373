"""What holds for every neural estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.base import clone, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator

import warpfit as wf
from tests.helpers import LAYOUTS, distance, saved_model
from warpfit.data.inputs import samples

pytestmark = pytest.mark.filterwarnings("ignore:.*converge:sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 2, (40, 7)).astype(float), RNG.integers(0, 3, 40)
MODELS = [
    wf.MLPClassifier(
        (5, 4),
        max_iter=3,
        batch_size=16,
        dropout=0.1,
        pretrain=["rbm", "autoencoder"],
        pretrain_iter=1,
    ),
    wf.MLPRegressor([5], max_iter=3, batch_size=16, solver="sgd", learning_rate="invscaling"),
    wf.RBM(5, n_iter=2, persistent=True),
    wf.DBN((5, 4), n_iter=2),
    wf.DenoisingAutoencoder((5, 4), n_iter=2, visible="gaussian"),
    wf.MBPClassifier((5, 4), max_iter=9, n_init=2),
    wf.MBPRegressor([5], max_iter=9, early_stopping=False),
    wf.MBPSearch(3, n_generations=2, max_iter=5),
]


@pytest.fixture(params=MODELS, ids=lambda model: type(model).__name__)
def model(request, device):
    return clone(request.param).set_params(random_state=0, device=device)


def output(model, x=X):
    name = next(n for n in ("predict_proba", "predict", "transform") if hasattr(model, n))
    return getattr(model, name)(x)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "model",
    [
        wf.MLPClassifier(max_iter=60, learning_rate_init=0.01),
        wf.MLPRegressor(max_iter=60, learning_rate_init=0.01),
        wf.RBM(8, n_iter=2),
        wf.DBN((8, 4), n_iter=2),
        wf.DenoisingAutoencoder((8, 4), n_iter=2),
        wf.MBPClassifier(max_iter=60),
        wf.MBPRegressor(max_iter=100),
        wf.MBPSearch(2, max_iter=30),
    ],
    ids=lambda model: type(model).__name__,
)
def test_check_estimator(model, device):
    results = check_estimator(model.set_params(device=device), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_a_row_gives_the_same_result_in_any_place(device):
    model = wf.DBN((7, 5), n_iter=1, random_state=0, device=device).fit(X)
    whole = model.transform(X[:21])
    for shift in range(21):
        assert (model.transform(np.roll(X[:21], shift, 0)) == np.roll(whole, shift, 0)).all()


def with_repeats(x):
    rows, columns = (np.tile(index, 2)[::-1] for index in x.nonzero())
    return sp.coo_array((x[rows, columns] / 2, (rows, columns)), x.shape)


def test_every_form_of_the_data_gives_the_same_bits(model):
    expected = output(clone(model).fit(X, Y))
    assert expected.dtype == (np.float64 if is_regressor(model) else np.float32)
    forms = [*LAYOUTS.values(), sp.csc_array, with_repeats, pd.DataFrame]
    for form in [*forms, lambda x: x.astype(bool), lambda x: x.astype(np.uint8)]:
        assert (output(clone(model).fit(form(X), Y), form(X)) == expected).all()


@pytest.mark.parametrize("scale", [1, 5], ids=["bernoulli", "gaussian"])
@pytest.mark.parametrize(
    "unsupervised",
    [*MODELS[2:4], wf.DenoisingAutoencoder((5, 4), n_iter=2)],
    ids=["RBM", "DBN", "autoencoder"],
)
def test_thin_sparse_input_gives_the_dense_model(unsupervised, scale, device, monkeypatch):
    monkeypatch.setattr("warpfit.solvers.networks.unsupervised._CELLS_AT_ONCE", 500)
    x = sp.csr_array(np.hstack([scale * X, np.zeros((len(X), 30))]))
    dense = clone(unsupervised).set_params(random_state=0, dtype="float64", device=device)
    sparse = clone(dense).fit(x)
    assert sparse._samples(x).stays_sparse
    assert sparse.loss_curve_ == pytest.approx(dense.fit(x.toarray()).loss_curve_, rel=1e-9)
    for name in ("transform", "reconstruct", "score_samples", "gibbs"):
        if hasattr(dense, name):
            assert distance(getattr(sparse, name)(x), getattr(dense, name)(x.toarray())) < 1e-9


def test_tensors_stay_where_they_are_and_unchanged(model, device):
    x = torch.tensor(X, dtype=torch.float32, device=device, requires_grad=True)
    found = output(model.set_params(device="auto").fit(x, torch.tensor(Y, device=device)), x)
    if not is_regressor(model):
        assert (found.device, found.requires_grad) == (x.device, False)
    assert distance(found, output(clone(model).set_params(device=device).fit(X, Y))) < 1e-6
    assert (x.numpy(force=True) == X).all()


def test_a_seed_gives_the_same_model_on_every_device(model):
    found = output(model.set_params(dtype="float64").fit(X, Y))
    assert distance(found, output(model.set_params(device="cpu").fit(X, Y))) < 1e-10
    assert distance(found, output(model.set_params(random_state=1).fit(X, Y))) > 1e-4


@pytest.mark.parametrize("form", [np.asarray, sp.coo_array])
def test_large_input_goes_in_blocks(model, form, monkeypatch):
    expected, x = output(model.fit(X, Y)), X.copy()
    monkeypatch.setattr(samples, "_CELLS_AT_ONCE", 60)
    assert distance(output(model, form(X)), expected) < 1e-6
    for value, name in [(np.nan, "NaN"), (-np.inf, "infinity"), (1e300, "too large for float32")]:
        if name == "NaN" and get_tags(model).input_tags.allow_nan:
            continue
        x[33, 2] = value
        fits = name.startswith("too large") and is_regressor(model)  # it predicts in float64
        for call in (output, lambda model, x: clone(model).fit(x, Y))[fits:]:
            with pytest.raises(ValueError, match=rf"X has .*{name}.* at \[33, 2\]"):
                call(model, form(x))


def test_saved_and_pickled_models_are_whole(model, tmp_path):
    table = pd.DataFrame(X, columns=[*"abcdefg"])
    wf.save(model.fit(table, Y), tmp_path / "model.safetensors")
    copies = wf.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))
    assert all(vars(copy).keys() == vars(model).keys() for copy in copies)
    if hasattr(model, "partial_fit"):  # the optimiser carries on too
        for each in (model, *copies):
            each.partial_fit(table, Y)
    for copy in copies:
        assert copy.get_params() == model.get_params()
        np.testing.assert_equal(
            *(getattr(m, "best_estimator_", m).loss_curve_ for m in (copy, model))
        )
        assert (output(copy, table) == output(model, table)).all()
        assert (
            distance(output(copy.set_params(device="cuda:99"), table), output(model, table)) < 1e-5
        )


# The first output for the identity matrix, when each of MODELS was saved.
FORMAT_1 = {
    "MLPClassifier": 0.442584,
    "MLPRegressor": -0.028858,
    "RBM": 0.502563,
    "DBN": 0.501527,
    "DenoisingAutoencoder": 0.000000,
    "MBPClassifier": 0.376405,
    "MBPRegressor": 0.808783,
    "MBPSearch": 0.474502,
}


@pytest.mark.parametrize("kind", FORMAT_1)
def test_models_of_format_1_open_unless_damaged(kind, tmp_path):
    found = output(saved_model(kind, tmp_path), np.eye(7))
    assert found.flat[0] == pytest.approx(FORMAT_1[kind], abs=1e-5)


def test_a_job_that_is_too_large_is_refused_at_once(model):
    size = (
        {"n_components": 10**10}
        if isinstance(model, wf.RBM)
        else {"hidden_layer_sizes": (10**6,) * 2}
    )
    with pytest.raises(MemoryError, match="needs at least"):
        clone(model).set_params(**size).fit(X, Y)
    with pytest.raises(MemoryError, match="fewer features"):
        model.fit(sp.coo_array((40, 10**12)), Y)


def test_an_interrupted_fit_keeps_the_earlier_model(model, monkeypatch):
    expected = output(model.fit(X, Y))

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("warpfit.solvers.networks.epochs.EpochRunner.run", interrupt)
    monkeypatch.setattr("warpfit.ops.mbp.trainer", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :3], Y)
    assert (output(model) == expected).all()


def test_progress_goes_to_standard_error_when_asked(model, capsys):
    model.fit(X, Y)
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=True).fit(X, Y)
    printed = capsys.readouterr()
    assert ("loss" in printed.err, printed.out) == (True, "")
