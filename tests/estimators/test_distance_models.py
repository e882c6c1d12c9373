"""What holds for every estimator that is built on distances."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.base import clone, is_regressor
from sklearn.utils.estimator_checks import check_estimator

import warpfit as wf
from tests.helpers import LAYOUTS, blobs, distance, saved_model
from warpfit.data.inputs import samples

X, Y = blobs(60, 7)
MODELS = [
    wf.KMeans(3, n_init=2),
    wf.SOM((2, 3), topology="hexagonal", max_iter=9),
    wf.SVC(class_weight={1: 2}, tol=1e-6, decision_function_shape="ovo"),
    wf.SVR(tol=1e-6),
    wf.RBFClassifier(6),
    wf.RBFRegressor(6),
]


def name_of(model):
    return type(model).__name__


@pytest.fixture(params=MODELS, ids=name_of)
def model(request, device):
    return clone(request.param).set_params(random_state=0, device=device)


def output(model, x=X):
    name = next(n for n in ("decision_function", "transform", "predict") if hasattr(model, n))
    return getattr(model, name)(x)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore:only . of the . clusters")
@pytest.mark.parametrize(
    "model",
    [wf.KMeans(), wf.SOM(max_iter=5), wf.SVC(), wf.SVR(), wf.RBFClassifier(), wf.RBFRegressor()],
    ids=name_of,
)
def test_check_estimator(model, device):
    results = check_estimator(model.set_params(device=device), on_fail=None)
    assert len(results) > 40
    failed = [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    # scikit-learn's own KMeans and SVC fail these too.
    assert [pair for pair in failed if "sample_weight_equivalence" not in pair[0]] == []


def test_every_form_of_the_data_gives_the_same_bits(model):
    x = np.abs(9 * X).round()
    expected = output(clone(model).fit(x, Y), x)
    assert expected.dtype == np.float64
    for form in [*LAYOUTS.values(), sp.csc_array, pd.DataFrame]:
        assert (output(clone(model).fit(form(x), Y), form(x)) == expected).all()
    for whole in (x.astype(np.uint8), x > 9):
        found, same = (output(model.fit(a, Y), a) for a in (whole, whole.astype(np.float32)))
        assert found.dtype == (np.float64 if is_regressor(model) else np.float32)
        assert (found == same).all()


def test_tensors_stay_where_they_are_and_unchanged(model, device):
    x = torch.tensor(X, device=device, requires_grad=True)
    found = output(model.set_params(device="auto").fit(x, torch.tensor(Y, device=device)), x)
    if not is_regressor(model):
        assert (found.device, found.requires_grad) == (x.device, False)
    assert distance(found, output(clone(model).set_params(device="cpu").fit(X, Y))) < 1e-5
    assert (x.numpy(force=True) == X).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("factor", [1e-9, 1e3, 1e20])
def test_the_scale_of_the_data_does_not_matter(model, factor, dtype):
    expected, x = output(clone(model).fit(X, Y)), (factor * X).astype(dtype)
    found = output(model.fit(x, Y), x) / (factor if hasattr(model, "transform") else 1)
    assert distance(found, expected) < 1e-4


def test_tight_float32_blobs_far_from_the_origin(model):
    x, y = blobs(90, spread=0.05)
    far = (x + 1e4).astype(np.float32)
    near = far - np.float32(1e4)
    found, expected = model.fit(far, y), clone(model).fit(near, y)
    assert distance(output(found, far), output(expected, near)) < 2e-3
    if not (isinstance(model, wf.SOM) or is_regressor(model)):
        assert (found.predict(far) == expected.predict(near)).all()


def test_integers_too_large_for_float32_keep_their_digits(model):
    x = (9 * X).astype(int)
    expected = output(clone(model).fit(x.astype(float), Y), x)
    assert distance(output(model.fit(x + 1_700_000_000, Y), x + 1_700_000_000), expected) < 1e-5


def test_large_input_goes_in_blocks(model, monkeypatch):
    expected = output(model.fit(X, Y))
    monkeypatch.setattr(samples, "_CELLS_AT_ONCE", 60)
    assert distance(output(model, sp.coo_array(X)), expected) < 1e-12


def test_values_too_extreme_for_their_squares_are_refused(model):
    for factor in (1e200, 1e-200):
        with pytest.raises(ValueError, match="Rescale"):
            model.fit(factor * X, Y)
    with pytest.raises(ValueError, match="Scale X"):
        output(model.fit(X, Y), 1e200 * X)


@pytest.mark.parametrize("model", [wf.SVC(), wf.RBFClassifier(9)], ids=name_of)
def test_text_labels_are_sorted(model):
    x, y = blobs(60, spread=0.1)
    labels = np.array(["pear", "apple", "fig"])[y]
    assert model.fit(x, labels).classes_.tolist() == ["apple", "fig", "pear"]
    assert (model.classes_[model.decision_function(x).argmax(1)] == labels).all()


def test_saved_and_pickled_models_are_whole(model, tmp_path):
    table = pd.DataFrame(X, columns=[*"abcdefg"])
    wf.save(model.fit(table, Y), tmp_path / "model.safetensors")
    copies = wf.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))
    for copy in copies:
        np.testing.assert_equal(vars(copy), vars(model))
    if hasattr(model, "partial_fit"):
        for each in (model, *copies):
            each.partial_fit(table + 1, Y)
    for copy in copies:
        assert (output(copy, table) == output(model, table)).all()
        assert (
            distance(output(copy.set_params(device="cuda:99"), table), output(model, table)) < 1e-9
        )


@pytest.mark.parametrize("form", [np.array, torch.tensor, pd.DataFrame, sp.csr_array])
def test_a_given_start_is_saved(form, tmp_path):
    wf.save(wf.KMeans(3, init=form(X[:3])).fit(X), tmp_path / "model")
    assert wf.load(tmp_path / "model").init == X[:3].tolist()


# The first output for the identity matrix, when each of MODELS was saved.
FORMAT_1 = {
    "KMeans": 3.170834,
    "SOM": 2.425162,
    "SVC": 0.008225,
    "SVR": 0.714606,
    "RBFClassifier": 0.406159,
    "RBFRegressor": 0.823026,
}


@pytest.mark.parametrize("kind", FORMAT_1)
def test_models_of_format_1_open_unless_damaged(kind, tmp_path):
    found = output(saved_model(kind, tmp_path), np.eye(7))
    assert found.flat[0] == pytest.approx(FORMAT_1[kind], abs=1e-5)


def test_a_job_that_is_too_large_is_refused_at_once(device):
    x = np.arange(10**6, dtype=np.float32)[:, None]
    for model in (wf.SOM((10**6, 10**6)), wf.RBFRegressor(10**6)):
        with pytest.raises(MemoryError, match="needs at least"):
            model.set_params(device=device).fit(x, x[:, 0])
    wide = wf.SOM((400, 500), max_iter=1, device=device).fit(x[:9])
    with pytest.raises(MemoryError, match="Transform fewer samples"):
        wide.transform(x)


def test_an_interrupted_fit_keeps_the_earlier_model(model, monkeypatch):
    expected = output(model.fit(X, Y))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("warpfit.runtime.progress._start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(verbose=1).fit(X[:, :3], Y)
    assert (output(model) == expected).all()


def test_progress_goes_to_standard_error_when_asked(model, capsys):
    model.fit(X, Y)
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=True).fit(X, Y)
    printed = capsys.readouterr()
    assert ("/" in printed.err, printed.out) == (True, "")
