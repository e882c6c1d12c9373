"""Whole fits of KMeans, SVC and SVR beside scikit-learn's, with only the import changed."""

import os
from functools import partial

import numpy as np
import sklearn.cluster
import sklearn.svm
from sklearn import datasets
from sklearn.metrics import log_loss

import warpfit as wf
from benchmarks.distance_peers import tube_objective
from benchmarks.distances import satellite, some_of_mnist
from benchmarks.measure import Row, call_ms, checked, in_turn, timed
from benchmarks.networks import bundled, mnist
from benchmarks.texts import tfidf

_QUICK_MS = 500  # a peer's fit that is worth repeating


def waves(count, features):
    """A smooth function of three of the features, with noise."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, features))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, -1] + 0.3 * rng.standard_normal(count)


def _models(kind, device, options):
    options = options | ({} if kind == "SVR" else {"random_state": 0})
    theirs = getattr(sklearn.cluster if kind == "KMeans" else sklearn.svm, kind)
    ours = getattr(wf, kind)(**options, device=device, verbose=-1)
    return {"ms": ours, "scikit-learn": theirs(**options)}


def _disagreement(ours, peer, x, y):
    if hasattr(peer, "inertia_"):
        return checked(ours.inertia_ / peer.inertia_ - 1, 1e-3)
    return checked(abs(ours.score(x[:1000], y[:1000]) - peer.score(x[:1000], y[:1000])), 0.003)


def fits(kind, device, jobs):
    """The row has the job with the worst ratio."""
    cases, errors = {}, []
    for name, (load, options) in jobs.items():
        (x, y), models = load()[:2], _models(kind, device, options)
        y = y > 0 if kind == "SVC" and y.dtype.kind == "f" else y
        calls = {side: partial(model.fit, x, y) for side, model in models.items()}
        if (peer_ms := timed(calls["scikit-learn"])[0]) < _QUICK_MS:
            cases[name] = in_turn(calls, min(int(_QUICK_MS / peer_ms / 4) + 1, 25))
        else:
            cases[name] = {"ms": call_ms(calls["ms"], 3), "scikit-learn": peer_ms}
        errors.append(_disagreement(*models.values(), x, y))
    name, worst = max(cases.items(), key=lambda case: case[1]["ms"] / case[1]["scikit-learn"])
    peer = {"scikit-learn": worst["scikit-learn"]}
    return Row(f"{kind} fits, {device}", worst["ms"], peer, None, max(errors), name, cases=cases)


def svc_probabilities():
    (x, y, _), (fresh, answers) = some_of_mnist(), mnist()[1]
    models = {
        flag: wf.SVC(C=10, probability=flag, random_state=0, verbose=-1) for flag in (False, True)
    }
    ms = in_turn({flag: partial(model.fit, x, y) for flag, model in models.items()}, 1, 5)
    loss = checked(log_loss(answers, models[True].predict_proba(fresh.astype(float))), 0.1)
    title = "SVC with probabilities, 20,000 MNIST images"
    note = f"log loss {loss:.5f} on the test set"
    return Row(title, ms[True], {"our plain fit": ms[False]}, note=note)


def svr_beside_libsvm(count=50_000):
    (x, y), (ours, peer) = waves(count, 50), _models("SVR", "cuda", {}).values()
    (peer_ms, _), ms = timed(partial(peer.fit, x, y)), call_ms(partial(ours.fit, x, y), 3)
    found, wanted = (tube_objective(m, y, ours.kernel_["gamma"], "cuda") for m in (ours, peer))
    error, note = checked(abs(found / wanted - 1), 1e-4), f"{len(ours.support_):,} support vectors"
    return Row(f"SVR fit, {count:,} × 50", ms, {"scikit-learn": peer_ms}, None, error, note)


def _mnist(count, dtype):
    x, y = mnist()[0]
    return x[:count].astype(dtype), y[:count]


_IRIS, _DIGITS, _CANCER, _DIABETES = (
    partial(bundled, getattr(datasets, f"load_{name}"))
    for name in ("iris", "digits", "breast_cancer", "diabetes")
)
_SHORT_TEXTS, _TEXTS = partial(tfidf, 300, 5000, words=20), partial(tfidf, 2000, 30_000)
_MANY_TEXTS, _HASHED = partial(tfidf, 20_000, 100_000), partial(tfidf, 1500, 2**20)
_SPARSE = {
    "TF-IDF 300 × 5,000": (_SHORT_TEXTS, {}),
    "TF-IDF 2,000 × 30,000": (_TEXTS, {}),
    "hashed 1,500 × 2²⁰": (_HASHED, {}),
}
_KMEANS = _SPARSE | {
    "iris, k = 3": (_IRIS, {"n_clusters": 3}),
    "digits, k = 10": (_DIGITS, {"n_clusters": 10}),
    "500,000 × 3": (partial(waves, 500_000, 3), {}),
    "100,000 × 64, k = 256": (partial(waves, 100_000, 64), {"n_clusters": 256, "max_iter": 50}),
    "TF-IDF 20,000 × 100,000, k = 20": (_MANY_TEXTS, {"n_clusters": 20}),
}
_SVM = _SPARSE | {
    "iris": (_IRIS, {}),
    "iris, linear": (_IRIS, {"kernel": "linear"}),
    "far blobs, 5,000 × 20": (
        partial(datasets.make_blobs, 5000, 20, centers=2, random_state=0),
        {},
    ),
    "far blobs, 1,000 × 10,000, linear": (
        partial(datasets.make_blobs, 1000, 10_000, centers=2, random_state=0),
        {"kernel": "linear"},
    ),
    "10,000 × 2": (partial(waves, 10_000, 2), {}),
    "5,000 × 2, C = 100": (partial(waves, 5000, 2), {"C": 100}),
    "5,000 × 10, linear": (partial(waves, 5000, 10), {"kernel": "linear"}),
    "20,000 × 50": (partial(waves, 20_000, 50), {}),
}
_SVC = _SVM | {
    "iris, probabilities": (_IRIS, {"probability": True}),
    "breast cancer": (_CANCER, {}),
    "digits": (_DIGITS, {}),
}
if "WARPFIT_DATA" in os.environ:
    _KMEANS |= {
        "satellite, k = 6": (satellite, {"n_clusters": 6}),
        "satellite, k = 150": (satellite, {"n_clusters": 150}),
        "MNIST, k = 10": (partial(_mnist, 60_000, "float64"), {"n_clusters": 10}),
        "MNIST, k = 10, float32": (partial(_mnist, 60_000, "float32"), {"n_clusters": 10}),
    }
    _SVC |= {
        "satellite": (satellite, {"C": 10}),
        "10,000 MNIST images": (partial(_mnist, 10_000, "float64"), {"C": 10}),
    }

CPU_WORKLOADS = {
    "kmeans-cpu": partial(fits, "KMeans", "cpu", _KMEANS),
    "svc-cpu": partial(fits, "SVC", "cpu", _SVC),
    "svr-cpu": partial(fits, "SVR", "cpu", _SVM | {"diabetes": (_DIABETES, {})}),
}
GPU_WORKLOADS = {
    "svr": svr_beside_libsvm,
    "kmeans-sparse": partial(
        fits, "KMeans", "cuda", {"TF-IDF 20,000 × 100,000": (_MANY_TEXTS, {"n_clusters": 20})}
    ),
    "svc-sparse": partial(
        fits, "SVC", "cuda", {"TF-IDF 5,000 × 50,000": (partial(tfidf, 5000, 50_000), {})}
    ),
}
if "WARPFIT_DATA" in os.environ:
    GPU_WORKLOADS["svc-probability"] = svc_probabilities
