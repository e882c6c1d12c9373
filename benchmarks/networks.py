"""Training steps and whole fits of the layered networks."""

import os
import warnings
from functools import cache, partial
from itertools import product
from math import inf
from pathlib import Path
from statistics import mean, median

import numpy as np
import pandas as pd
import torch
from sklearn import datasets, neural_network
from sklearn.base import clone
from sklearn.preprocessing import scale

import warpfit as wf
from benchmarks import network_peers as peers
from benchmarks.measure import Row, call_ms, checked, graphed, in_turn, sweep_ms, timed
from benchmarks.texts import tfidf

SMALL, LARGE = (784, 512, 256, 10), (4096, 4096, 4096, 10)
SGD = {"solver": "sgd", "momentum": 0.9, "random_state": 0, "verbose": -1}
# A loss that is as near as this to float64's after some steps has had the right updates.
LIMIT = 1e-3


def graph_ms(step):
    return call_ms(graphed(step), calls=20)


def both_optimisers(step, *arguments, **options):
    return {
        f"PyTorch graph, {name}": graph_ms(step(*arguments, "cuda", fused=fused, **options))
        for name, fused in [("foreach", False), ("fused", True)]
    }


def step_row(title, model, epochs, inputs, classes, steps, peers_ms):
    """A step's share of an epoch of `fit`, so with the shuffle and the gathering of rows."""
    x = torch.rand(steps * model.batch_size, inputs, device="cuda")
    y = np.arange(len(x)) % classes

    def fit(count, rows=None, **options):
        return clone(model).set_params(**{epochs: count}, **options).fit(x[:rows], y[:rows])

    rows = max(4 * model.batch_size, 300)
    found, exact = (fit(1, rows, dtype=d).loss_curve_[0] for d in ("float32", "float64"))
    error = checked(abs(found / exact - 1), LIMIT)
    ms = sweep_ms(fit, 2, 22, repeats=3) / steps
    note = f"{1 - ms / min(peers_ms.values()):.0%} less time"
    return Row(title, ms, peers_ms, None, error, note)


def mlp(widths, batch, steps):
    plain = {"nesterovs_momentum": False, "alpha": 0, "tol": 0, "n_iter_no_change": inf}
    model = wf.MLPClassifier(widths[1:-1], batch_size=batch, **plain, **SGD)
    title = f"MLP {'-'.join(map(str, widths))}, batch {batch}"
    return step_row(
        title,
        model,
        "max_iter",
        widths[0],
        widths[-1],
        steps,
        both_optimisers(peers.mlp_step, widths, batch),
    )


def rbm():
    model = wf.RBM(500, batch_size=128, learning_rate=0.01, **SGD)
    peer = {"PyTorch graph": graph_ms(peers.rbm_step(784, 500, 128, "cuda"))}
    return step_row("RBM 784 x 500, CD-1, batch 128", model, "n_iter", 784, 1, 469, peer)


def autoencoder(tied):
    model = wf.DenoisingAutoencoder(500, activation="logistic", tied=tied, batch_size=128, **SGD)
    peer = both_optimisers(peers.autoencoder_step, 784, 500, 128, tied=tied)
    title = f"autoencoder 784 x 500, {'tied' if tied else 'free'} weights, batch 128"
    return step_row(title, model, "n_iter", 784, 1, 469, peer)


@cache
def mnist():
    stored = np.load(Path(os.environ["WARPFIT_DATA"]) / "images/mnist.npz")
    return [
        (stored[f"x_{part}"].reshape(-1, 784) / np.float32(255), stored[f"y_{part}"])
        for part in ("train", "test")
    ]


def mnist_fit(title, least, **options):
    """From NumPy on the host, with three seeds, each of which must reach the accuracy `least`."""
    train, test = mnist()
    models = [
        wf.MLPClassifier(SMALL[1:-1], tol=0, random_state=seed, **options) for seed in range(3)
    ]
    clone(models[0]).set_params(max_iter=1, pretrain_iter=1).fit(*train)
    ms = median(timed(partial(model.fit, *train))[0] for model in models)
    scores = [model.score(*test) for model in models]
    checked(1 - min(scores), 1 - least)
    note = f"test accuracy {mean(scores):.2%}, from {min(scores):.2%} to {max(scores):.2%}"
    return Row(f"MNIST fit, {title}", ms, note=note)


def cpu_epoch():
    train, _ = mnist()

    def fit(kind, epochs, **options):
        with warnings.catch_warnings(action="ignore"):
            return kind(SMALL[1:-1], max_iter=epochs, random_state=0, **options).fit(*train)

    ours = partial(fit, wf.MLPClassifier, device="cpu")
    theirs = partial(fit, neural_network.MLPClassifier)
    (first_ms, first), (peer_first_ms, peer_first) = (timed(partial(f, 1)) for f in (ours, theirs))
    error = checked(abs(first.loss_ / peer_first.loss_ - 1), 0.01)
    # Over several epochs, since the weights of blank pixels soon underflow and slow a CPU down.
    ms, peer_ms = (timed(partial(f, 6))[0] / 6 for f in (ours, theirs))
    cases = {"a fit of one epoch": {"ms": first_ms, "scikit-learn": peer_first_ms}}
    return Row("MNIST epoch, CPU", ms, {"scikit-learn": peer_ms}, None, error, cases=cases)


def beside_scikit_learn(kind, epochs, device):
    options = {"max_iter": epochs, "tol": 0, "n_iter_no_change": inf, "random_state": 0}
    return {
        "ms": getattr(wf, kind)(device=device, **options),
        "scikit-learn": getattr(neural_network, kind)(**options),
    }


def loss_error(models):
    return checked(abs(float(models["ms"].loss_ / models["scikit-learn"].loss_) - 1), 0.05)


def cpu_fits(title, load, epochs, rounds=5):
    """Both estimators from both types, with default options. The row has the worst ratio."""
    (x, y), cases, errors = load(), {}, []
    for kind, dtype in product(["MLPClassifier", "MLPRegressor"], ["float64", "float32"]):
        models, inputs = beside_scikit_learn(kind, epochs, "cpu"), x.astype(dtype)
        targets = y if kind == "MLPClassifier" else scale(y.astype(float)).astype(dtype)
        fits = {name: partial(model.fit, inputs, targets) for name, model in models.items()}
        with warnings.catch_warnings(action="ignore"):
            cases[f"{kind}.fit, {dtype}"] = in_turn(fits, 1, rounds)
        errors.append(loss_error(models))
        predictions = {name: partial(model.predict, inputs) for name, model in models.items()}
        cases[f"{kind}.predict, {dtype}"] = in_turn(predictions, 3, rounds)
    name, worst = max(cases.items(), key=lambda case: case[1]["ms"] / case[1]["scikit-learn"])
    peer = {"scikit-learn": worst["scikit-learn"]}
    return Row(f"MLP on {title}, CPU", worst["ms"], peer, None, max(errors), name, cases=cases)


def sparse_fit(rows, columns, epochs):
    """Whole fits from SciPy on the host, and an epoch without the set-up."""
    x, y = tfidf(rows, columns)
    models = beside_scikit_learn("MLPClassifier", 1, "cuda")
    with warnings.catch_warnings(action="ignore"):
        scikit_ms, _ = timed(partial(models["scikit-learn"].fit, x, y))
        fits = {
            "ms": lambda count: clone(models["ms"]).set_params(max_iter=count).fit(x, y),
            "PyTorch, CSR": lambda count: peers.sparse_mlp_fit(x, y, 100, 200, count, "cuda"),
        }
        epoch = {name: sweep_ms(fit, 1, 1 + epochs, repeats=3) for name, fit in fits.items()}
        whole = {name: call_ms(partial(fit, epochs), 3) for name, fit in fits.items()}
    models["ms"].fit(x, y)
    ms, title = epoch.pop("ms"), f"MLP epoch on TF-IDF {rows:,} x {columns:,}"
    peers_ms = epoch | {"scikit-learn, a fit of one epoch": scikit_ms}
    cases = {f"a fit of {epochs} epochs": whole}
    return Row(title, ms, peers_ms, None, loss_error(models), cases=cases)


def bundled(load):
    x, y = load(return_X_y=True)
    return scale(x), scale(y) if y.dtype.kind == "f" else y


def satellite():
    table = pd.read_csv(Path(os.environ["WARPFIT_DATA"]) / "tables/satellite.csv")
    return np.ascontiguousarray(scale(table.iloc[:, :-1])), pd.factorize(table.iloc[:, -1])[0]


LONG = {"dropout": 0.3, "max_iter": 40}
GPU_WORKLOADS = {
    "mlp-1": partial(mlp, SMALL, 1, 2000),
    "mlp-8": partial(mlp, SMALL, 8, 500),
    "mlp-128": partial(mlp, SMALL, 128, 469),
    "mlp-1024": partial(mlp, SMALL, 1024, 100),
    "mlp-tiny": partial(mlp, (60, 16, 2), 104, 500),
    "mlp-odd": partial(mlp, (333, 1001, 77, 130, 45), 200, 300),
    "mlp-large": partial(mlp, LARGE, 1024, 32),
    "rbm": rbm,
    "autoencoder": partial(autoencoder, True),
    "autoencoder-free": partial(autoencoder, False),
    "mlp-sparse": partial(sparse_fit, 10_000, 50_000, 20),
    "mlp-hashed": partial(sparse_fit, 1500, 2**20, 20),
}
CPU_WORKLOADS = {
    "mlp-cpu-iris": partial(cpu_fits, "iris", partial(bundled, datasets.load_iris), 200),
    "mlp-cpu-digits": partial(cpu_fits, "digits", partial(bundled, datasets.load_digits), 30),
    "mlp-cpu-sparse-small": partial(
        cpu_fits, "TF-IDF 2,000 x 2,000", partial(tfidf, 2000, 2000, words=30), 10
    ),
    "mlp-cpu-sparse": partial(
        cpu_fits, "TF-IDF 10,000 x 50,000", partial(tfidf, 10_000, 50_000), 1, rounds=2
    ),
}
if "WARPFIT_DATA" in os.environ:
    GPU_WORKLOADS |= {
        "mnist": partial(mnist_fit, "15 epochs", 0.98, dropout=0.3, max_iter=15),
        "mnist-plain": partial(mnist_fit, "40 epochs", 0.982, **LONG),
        "mnist-rbm": partial(mnist_fit, "pre-trained as RBMs", 0.982, pretrain="rbm", **LONG),
        "mnist-autoencoder": partial(
            mnist_fit, "pre-trained as autoencoders", 0.982, pretrain="autoencoder", **LONG
        ),
    }
    CPU_WORKLOADS |= {
        "mlp-cpu": cpu_epoch,
        "mlp-cpu-satellite": partial(cpu_fits, "satellite", satellite, 20),
        "mlp-cpu-mnist": partial(cpu_fits, "MNIST", lambda: mnist()[0], 2, rounds=2),
    }
