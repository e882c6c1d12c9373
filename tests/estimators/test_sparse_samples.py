"""Sparse input stays sparse in the estimators that are built on distances."""

import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.base import clone, is_classifier
from sklearn.exceptions import InconsistentVersionWarning

import warpfit as wf
from benchmarks.texts import tfidf
from tests.estimators.test_distance_models import name_of, output
from tests.helpers import distance, saved_model
from warpfit.data.inputs import samples
from warpfit.runtime import memory

ALL, LABELS = tfidf(160, 900, classes=3, words=25)
ALL.data *= np.random.default_rng(0).uniform(0.5, 2, ALL.nnz)  # so that no distances tie
X, Y, FRESH = ALL[:120], LABELS[:120], ALL[120:]  # the last has words that X lacks
MODELS = [
    wf.KMeans(4, n_init=2),
    wf.KMeans(4, init=FRESH[:4].toarray()),
    wf.SOM((2, 3), max_iter=9),
    wf.SOM((2, 2), init=FRESH[:4].toarray(), max_iter=2, sigma=0.02, final_sigma=0.01),
    wf.SVC(tol=1e-8, decision_function_shape="ovo", probability=True),
    wf.SVC(tol=1e-8, decision_function_shape="ovo", kernel="linear"),
    wf.SVR(tol=1e-8, kernel="poly", coef0=1),
    wf.RBFClassifier(6),
    wf.RBFRegressor(1),
]


@pytest.fixture(params=MODELS, ids=name_of)
def model(request, device):
    return clone(request.param).set_params(random_state=0, device=device)


def test_either_form_gives_the_same_model_for_either_form(model):
    dense = clone(model).fit(X.toarray(), Y)
    expected = output(dense, FRESH.toarray())
    for fitted in (dense, model.fit(X, Y)):
        for new in (FRESH, FRESH.toarray()):
            assert distance(output(fitted, new), expected) < 1e-6
    for name in ("cluster_centers_", "centers_", "support_vectors_", "coef_"):
        if hasattr(dense, name):
            assert type(getattr(model, name)) is np.ndarray
            np.testing.assert_allclose(getattr(model, name), getattr(dense, name), atol=1e-6)


@pytest.mark.parametrize("kind", [wf.KMeans(4), wf.SOM((2, 3)), wf.RBFClassifier(5)], ids=name_of)
def test_partial_fit_meets_new_features(kind, device):
    models = [clone(kind).set_params(random_state=0, device=device) for _ in range(2)]
    more = {"classes": [0, 1, 2]} if is_classifier(kind) else {}
    for rows in np.split(np.arange(120), 3):
        models[0].partial_fit(X[rows], Y[rows], **more)
        models[1].partial_fit(X[rows].toarray(), Y[rows], **more)
    assert distance(*(output(model, FRESH) for model in models)) < 1e-6


def test_any_layout_gives_the_same_bits_and_is_not_changed(model):
    entries, order = X.tocoo(), np.random.default_rng(0).permutation(2 * X.nnz)
    places = np.tile(entries.coords, 2)[:, order]
    halves = sp.coo_array((np.tile(entries.data / 2, 2)[order], places), X.shape)
    backwards = sp.csr_matrix(X[:, ::-1])
    backwards.indices = X.shape[1] - 1 - backwards.indices
    unsorted, expected = backwards.indices.copy(), output(clone(model).fit(X, Y), X)
    tensor = torch.tensor(X.toarray()).to_sparse_csr()
    for form in (halves, backwards, X.tocsc(), tensor):
        assert distance(output(model.fit(form, Y), form), expected) == 0
    assert (backwards.indices == unsorted).all()


def test_float32_stays_float32(model):
    found = output(clone(model).fit(X.astype(np.float32), Y), FRESH.astype(np.float32))
    expected = output(model.fit(X.astype(np.float32).toarray(), Y), FRESH.toarray())
    assert found.dtype == expected.dtype
    assert distance(found, expected) < 1e-4


@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize(
    "kind",
    [
        wf.KMeans(3),
        wf.SVR(tol=1e-8, gamma=0.05),
        wf.SVR(tol=1e-8, kernel="linear"),
        wf.RBFRegressor(5),
    ],
    ids=name_of,
)
def test_timestamps_among_the_words_do_not_cancel(kind, count, device):
    times = np.random.default_rng(0).integers(1, 1024, (160, count)) / 1024
    near, far = (sp.hstack([ALL, times + offset]).tocsr() for offset in (0, 1.7e9))
    kind = clone(kind).set_params(random_state=0, device=device)
    found, expected = (output(kind.fit(x[:120], Y), x[120:]) for x in (far, near))
    assert distance(found, expected) < 1e-5


def test_labels_are_those_of_the_centres_as_they_are_stored(device):
    times = 1e7 + 3 * np.random.default_rng(0).random((120, 1))
    x = sp.hstack([X, times]).astype(np.float32)
    model = wf.KMeans(5, init=lambda x, k, random_state: x[:k], n_init=1, device=device).fit(x)
    assert (model.labels_ == model.predict(x)).all()
    assert model.inertia_ == pytest.approx(-model.score(x))


@pytest.mark.parametrize("cache_size", [None, 0.5])
def test_many_working_sets_of_sparse_rows(cache_size, device):
    x, y = tfidf(1700, 400, classes=3, words=20)
    model = wf.SVC(tol=1e-5, cache_size=cache_size, decision_function_shape="ovo", device=device)
    found, expected = (output(model.fit(a, y), x[:99]) for a in (x, x.toarray()))
    assert distance(found, expected) < 1e-4


@pytest.mark.filterwarnings("ignore:only 1 of")
@pytest.mark.parametrize(
    "kind", [wf.KMeans(2), wf.SOM((1, 2)), wf.SVC(), wf.RBFRegressor(2)], ids=name_of
)
def test_a_matrix_with_no_entries(kind, device):
    x, y, kind = sp.csr_array((6, 900)), np.arange(6) % 2, clone(kind).set_params(device=device)
    found, expected = (output(kind.fit(a, y), FRESH) for a in (x, x.toarray()))
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_new_rows_go_in_blocks_and_nan_is_named(model, monkeypatch):
    expected = output(model.fit(X, Y), FRESH)
    monkeypatch.setattr(samples, "_CELLS_AT_ONCE", 200)
    assert distance(output(model, FRESH), expected) < 1e-12
    with pytest.raises(ValueError, match=r"X has NaN at \[33, 5\]"):
        output(model, FRESH + sp.coo_array(([np.nan], ([33], [5])), FRESH.shape))


@pytest.mark.parametrize("kind", [wf.SVC, wf.SVR])
def test_support_vectors_are_stored_sparse(kind, device, tmp_path):
    wide = sp.csr_array((X.data, X.indices.astype(np.int64) << 30, X.indptr), (120, 10**12))
    model = kind(gamma=1, device=device).fit(wide, Y)
    wf.save(model, tmp_path / "model")
    assert max(len(pickle.dumps(model)), (tmp_path / "model").stat().st_size) < 20 * X.nnz
    expected = output(kind(gamma=1, device=device).fit(X, Y), X)
    assert distance(output(wf.load(tmp_path / "model"), wide), expected) < 1e-12
    assert kind.__name__ in model._repr_html_()  # as a notebook shows it
    with pytest.raises(MemoryError, match="Take the rows support_"):
        print(model.support_vectors_)
    for dense in (wf.KMeans(), wf.SOM(), wf.RBFRegressor()):
        with pytest.raises(MemoryError, match="Centres are dense"):
            dense.set_params(device=device).fit(wide, Y)


@pytest.mark.parametrize("kind", [wf.KMeans, wf.SOM, wf.SVC, wf.SVR, wf.RBFRegressor])
def test_the_memory_check_counts_the_working_copies(kind, monkeypatch):
    x = np.broadcast_to(1.0, (2000, 10_000))
    monkeypatch.setattr(memory, "free_memory", lambda: 2.5 * x.nbytes)
    with pytest.raises(MemoryError, match="needs at least"):
        kind(device="cpu").fit(x, np.arange(2000) % 2)


def test_a_model_of_format_1_opens_with_its_probabilities(tmp_path):
    pickled = (Path(__file__).parents[1] / "saved/svc-sparse-format-1.pickle").read_bytes()
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        models = saved_model("SVC", tmp_path, "svc-sparse"), pickle.loads(pickled)
    for model in models:
        found = model.predict_proba(sp.eye_array(1, 200))[0]
        assert found == pytest.approx([0.28583997, 0.33852147, 0.37563856])


_HASHED = """
import psutil, numba, warpfit as wf
from benchmarks.texts import tfidf
x, y = tfidf(1500, 2**20)
models = [kind(device="cpu") for kind in (wf.KMeans, wf.SVC, wf.SVR)]
before = psutil.Process().memory_info().rss
for model in models:
    model.fit(x, y).predict(x)
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
print(1024 * int(peak.split()[1]) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_million_hashed_features_take_under_a_gigabyte():
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        int(subprocess.check_output([sys.executable, "-c", _HASHED], env=os.environ | paths)) < 1e9
    )
