"""Consensus and semi-supervised NMF, and NMF's files."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.exceptions import NotFittedError
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import normalize

import warpfit as wf
from tests.helpers import distance
from warpfit.analysis import pool
from warpfit.data.storage import container

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SAVED = Path(__file__).parent.with_name("saved")


def clusters(samples=90, features=50, count=3):
    """Each sample is mostly one programme: the data, the classes and the unit programmes."""
    rng, classes = np.random.default_rng(0), np.arange(samples) % count
    h = rng.random((count, features)) * (rng.random((count, features)) < 0.4)
    h /= np.linalg.norm(h, axis=1, keepdims=True)
    w = np.eye(count)[classes] + 0.3 * rng.random((samples, count)) ** 4
    return w @ h + 0.003 * rng.random((samples, features)), classes, h


def agreeing(labels, classes):
    counts = pd.crosstab(labels, classes).to_numpy()
    return counts[linear_sum_assignment(counts, maximize=True)].sum()


X, CLASSES, PROGRAMMES = clusters()
TABLE = pd.DataFrame(X, [f"cell {i}" for i in range(90)], [f"géne {i}" for i in range(50)])


@pytest.mark.parametrize("beta_loss", ["frobenius", "kullback-leibler"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_consensus_finds_planted_programmes(beta_loss, form, device):
    options = {"n_init": 10, "beta_loss": beta_loss, "random_state": 0, "device": device}
    result = wf.consensus_nmf(form(X), 3, **options)
    assert (PROGRAMMES @ result.components.T).max(1).min() > 0.995
    np.testing.assert_allclose(np.linalg.norm(result.components, axis=1), 1)
    assert result.stability.min() > 0.9
    assert agreeing(result.labels, CLASSES) == len(X)
    assert result.rel_error == pytest.approx(distance(result.usages @ result.components, X))
    assert (np.diff(result.usages.sum(0)) <= 0).all()
    assert np.array_equal(wf.consensus_nmf(form(X), 3, **options).usages, result.usages)


def test_sparse_data_gives_the_same_however_it_is_held(device):
    find = partial(wf.consensus_nmf, n_components=3, n_init=4, random_state=0, device=device)
    thin = np.kron(np.eye(3), np.ones((30, 1))) @ np.eye(3, 50) * X.sum(1, keepdims=True)
    for x, options in [(thin, {}), (X, {"max_memory": "350kB"}), (X, {})]:
        assert distance(find(sp.csr_array(x), **options).components, find(x).components) < 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_clusters_are_as_good_as_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    points = normalize(np.tile(rng.random((6, 30)), (20, 1)) + rng.exponential(0.3, (120, 30)))
    found = pool.Pool(torch.tensor(points).view(20, 6, 30)).clusters(
        np.inf, np.random.RandomState(0)
    )
    members = [points[found.labels == label] for label in range(6)]
    inertia = sum(((part - part.mean(0)) ** 2).sum() for part in members)
    assert inertia < 1.02 * KMeans(6, n_init=10, random_state=0).fit(points).inertia_
    assert found.silhouette == pytest.approx(silhouette_score(points, found.labels))
    assert distance(found.medians, normalize([np.median(part, 0) for part in members])) < 1e-14


def test_shuffled_genes_are_no_finding(data, device):
    counts = sp.load_npz(data / "genes/kang_ifnb_counts.npz")
    genes = wf.gene_programs(counts, 1, n_top_genes=1000, n_init=2).genes
    x = counts[:, genes].toarray()
    noise = sp.csr_array(np.random.default_rng(0).permuted(x / x.std(0), axis=0))
    with pytest.warns(UserWarning, match="carr(y|ies) each of the components") as warned:
        result = wf.consensus_nmf(noise, 10, n_init=10, random_state=0, device=device)
    assert warned[0].filename == __file__
    assert result.carriers[result.stability > 0.9].max() <= 5
    with pytest.warns(UserWarning, match="No genes are listed for them"):
        assert wf.gene_modules(result, mode=1).gene.nunique() < 0.02 * x.shape[1]
    one_fit = wf.NMF(10, random_state=0, device=device).fit(noise)
    assert wf.gene_modules(one_fit, mode=1).component.value_counts().max() < 0.02 * x.shape[1]


def test_an_odd_sample_is_stable_but_doubtful(device):
    x = np.tile(X, (2, 1))
    x[7] = 9 * np.eye(50)[3]
    with pytest.warns(UserWarning, match="one sample carries component 3"):
        result = wf.consensus_nmf(x, 4, n_init=6, random_state=0, device=device)
    assert (result.stability[3] > 0.9, result.carriers[3]) == (True, 1)
    assert result.carriers[:3].min() > 20


def test_too_many_components_are_unstable(device):
    result = wf.consensus_nmf(X, 8, n_init=10, max_iter=100, random_state=0, device=device)
    assert result.stability.min() < 0.6


def test_consensus_of_many_samples_with_an_empty_one(device):
    x = torch.from_numpy(np.tile(X[:, :12], (1500, 1))).to(device, torch.float32)
    x[5] = 0
    result = wf.consensus_nmf(x, 2, n_init=2, max_iter=10, random_state=0)
    assert result.usages.device == x.device
    assert (result.labels[5], np.delete(result.labels, 5).min()) == (-1, 0)


def test_consensus_of_one_component_and_of_zeros(device):
    assert wf.consensus_nmf(X, 1, n_init=3, device=device).stability.tolist() == [1]
    nothing = wf.consensus_nmf(0 * X, 2, n_init=3, device=device)
    assert (nothing.rel_error, set(nothing.labels), nothing.usages.any()) == (0, {-1}, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_init": 1}, "n_init must be at least 2"), ({"x": -X}, r"x has -.* at \[0, 0\]")],
)
def test_bad_consensus(options, message):
    with pytest.raises(ValueError, match=message):
        wf.consensus_nmf(**{"x": X, "n_components": 2} | options)


@pytest.mark.parametrize("beta_loss", ["frobenius", "kullback-leibler"])
def test_golub_leukaemia(beta_loss, data, device):
    golub = np.load(data / "genes/golub_all_aml.npz")
    result = wf.consensus_nmf(golub["x"].T, 3, beta_loss=beta_loss, random_state=0, device=device)
    assert agreeing(result.labels, golub["labels"]) >= 35


@pytest.mark.parametrize("form", [np.asarray, sp.coo_array, torch.from_numpy])
def test_semi_supervised_joins_the_classes_bases(form, device):
    names = np.array(["tea", "coffee", "milk"], object)[CLASSES]
    names[::4] = -1
    model = wf.SemiSupervisedNMF(2, device=device)
    w = np.asarray(model.fit_transform(form(X), names))
    assert (list(model.classes_), w.shape) == (["coffee", "milk", "tea"], (90, 6))
    alone = wf.NMF(2, device=device).fit(X[names == "milk"]).components_
    assert distance(model.components_[2:4], alone / np.linalg.norm(alone, axis=1)[:, None]) < 1e-6
    assert agreeing(w.reshape(90, 3, 2).sum(2).argmax(1), CLASSES) == 90


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, CLASSES[1:], "89 labels, but X has 90"),
        (X, -np.ones(90), "no labelled sample"),
        (X, X[:, 0], "continuous"),
        (X, pd.Series(["a", "b", None] * 30), "Give -1"),
        (X, pd.array([1, 2, None] * 30), "Give -1"),
        (X * np.where(np.arange(90) == 40, -1, 1)[:, None], CLASSES, r"at \[40, 0\]"),
    ],
)
def test_bad_semi_supervised(x, y, message):
    with pytest.raises(ValueError, match=message):
        wf.SemiSupervisedNMF().fit(x, y)


def test_estimators_are_saved_whole(tmp_path, device):
    shared = {"dtype": np.float32, "device": torch.device(device), "max_iter": np.int64(20)}
    for model in [
        wf.NMF(3, solver="mu", beta_loss=1, alpha_W=1e-3, random_state=4, **shared),
        wf.SemiSupervisedNMF(1, random_state=np.random.RandomState(0), **shared),
    ]:
        with pytest.raises(NotFittedError):
            wf.save(model, tmp_path / "m")
        wf.save(model.fit(TABLE, np.array(["b", "a", "c"])[CLASSES]), tmp_path / "m")
        loaded = wf.load(tmp_path / "m")
        assert (type(loaded), vars(loaded).keys()) == (type(model), vars(model).keys())
        for name in vars(model).keys() - {"dtype", "device", "random_state"}:
            assert np.array_equal(getattr(loaded, name), getattr(model, name)), name
        assert np.array_equal(loaded.transform(TABLE), model.transform(TABLE))


def test_a_consensus_is_saved_whole(tmp_path):
    result = wf.consensus_nmf(TABLE, 3, n_init=4)
    wf.save(result, tmp_path / "c")
    for name, value in vars(result).items():
        assert np.array_equal(getattr(wf.load(tmp_path / "c"), name), value), name
    assert (result.sample_names[2], result.feature_names[1]) == ("cell 2", "géne 1")


def test_models_of_format_1_still_open():
    """Fitted to `TABLE` with 3 components."""
    nmf, semi, consensus = (
        wf.load(SAVED / f"{kind}-format-1.safetensors")
        for kind in ("nmf", "semi-supervised-nmf", "consensus")
    )
    for model in (nmf, semi):
        assert distance(model.inverse_transform(model.transform(TABLE)), X) < 0.05
    assert (nmf.beta_loss, nmf.dtype, nmf.n_init) == ("kullback-leibler", "float32", 2)
    assert list(semi.classes_) == ["a", "b", "c"]
    assert consensus.rel_error == pytest.approx(
        distance(consensus.usages @ consensus.components, X)
    )
    assert (agreeing(consensus.labels, CLASSES), consensus.sample_names[89]) == (90, "cell 89")


@pytest.mark.parametrize("name", ["nmf", "consensus"])
def test_a_damaged_file(name, tmp_path):
    kind, arrays, details = container.read(SAVED / f"{name}-format-1.safetensors")
    for damaged in ({}, {key: array[1:] for key, array in arrays.items() if key != "usages"}):
        container.write(tmp_path / "m", kind, damaged and arrays | damaged, details)
        with pytest.raises(ValueError, match="is damaged"):
            wf.load(tmp_path / "m")
