"""Epochs of Multiple Back-Propagation, its search, and its accuracy on real tables."""

import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

import warpfit as wf
from benchmarks.mbp_peer import Epoch
from benchmarks.measure import Row, call_ms, checked, graphed, sweep_ms, timed


def table(name):
    found = pd.read_csv(Path(os.environ["WARPFIT_DATA"]) / f"tables/{name}.csv")
    y = np.unique(found.pop("class"), return_inverse=True)[1]
    return found.filter(regex="^(?!outcome|lesion_|cp_data)").to_numpy(np.float32), y


def planted(count, features, classes):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (count, features)).astype(np.float32)
    return x, np.sin(x @ rng.normal(0, 0.3, (features, classes))).argmax(1)


def peer_for(x, y, width, networks=None):
    least, most = x.aminmax(dim=0)
    targets = torch.nn.functional.one_hot(torch.tensor(y)).to(x)
    scaled = 2 * (x - least) / (most - least) - 1
    return Epoch(scaled, targets if targets.shape[1] > 2 else targets[:, 1:], width, networks)


def error_beside_the_peer(fit, x, y, width):
    """Of the best loss in ten epochs, when the peer starts from our weights in float64."""
    start, peer = fit(1, 1), peer_for(x.double(), y, width)
    first = [
        np.vstack(pair)
        for pair in zip(
            start.coefs_[:1] + start.space_coefs_,
            start.intercepts_[:1] + start.space_intercepts_,
            strict=True,
        )
    ]
    values = np.hstack(first), start.coefs_[1], start.intercepts_[1]
    for part, given in zip(peer.parts(peer.weights), values, strict=True):
        part.copy_(torch.tensor(given))
    for _ in range(10):
        peer()
    return checked(
        abs(fit(1, 10).loss_curve_.min() / (peer.best.item() ** 2 / (2 * len(y))) - 1), 1e-3
    )


def epoch(title, data, width, networks=1, lengths=(100, 4100), device="cuda"):
    x, y = data()
    x = torch.tensor(x, device=device)

    def fit(networks, epochs):
        options = {"early_stopping": False, "random_state": 0, "verbose": -1}
        return wf.MBPClassifier(width, n_init=networks, max_iter=epochs, **options).fit(x, y)

    def peer_ms(networks):
        step = peer_for(x, y, width, networks)
        return call_ms(graphed(step) if x.is_cuda else step, calls=20)

    peers = {"PyTorch" + " in turn" * (networks > 1): networks * peer_ms(None)}
    if networks > 1:
        peers["bmm"] = peer_ms(networks)
    ms = sweep_ms(partial(fit, networks), *lengths, 3)
    error = error_beside_the_peer(fit, x, y, width)
    return Row(f"MBP epoch, {title}, width {width}, {networks} at once", ms, peers, None, error)


def accuracy(model, x, y):
    folds = [StratifiedKFold(10, shuffle=True, random_state=seed) for seed in range(3)]
    with warnings.catch_warnings(action="ignore"):
        return float(
            np.mean([cross_val_score(model(cv.random_state), x, y, cv=cv) for cv in folds])
        )


def accuracies(name):
    (x, y), cases = table(name), {}

    def model(selective, imputed, seed):
        network = wf.MBPClassifier(selective=selective, random_state=seed)
        return make_pipeline(SimpleImputer(), network) if imputed else network

    for imputed in [False, True][: 1 + np.isnan(x).any().item()]:
        for kind, selective in [("MBP", True), ("BP", False)]:
            ms, score = timed(partial(accuracy, partial(model, selective, imputed), x, y))
            cases[kind + ", mean imputation" * imputed] = {"accuracy": score, "ms a fit": ms / 30}
    return Row(f"MBP cross-validation, {name}", cases["MBP"]["ms a fit"], cases=cases)


def search():
    x, y = table("sonar")
    return Row(
        "MBPSearch of 128 networks, sonar",
        call_ms(lambda: wf.MBPSearch(random_state=0).fit(x, y), 3),
    )


GPU_WORKLOADS = {
    "mbp-large": partial(
        epoch, "500,000 x 54", partial(planted, 500_000, 54, 7), 128, 1, (10, 210)
    ),
    "mbp-odd": partial(epoch, "3,001 x 17", partial(planted, 3001, 17, 5), 45, 37, (50, 550)),
    "mbp-wide": partial(epoch, "2,000 x 784", partial(planted, 2000, 784, 10), 100, 1, (50, 350)),
}
CPU_WORKLOADS = {}
if "WARPFIT_DATA" in os.environ:
    SONAR = partial(table, "sonar")
    GPU_WORKLOADS |= {
        "mbp-sonar": partial(epoch, "sonar", SONAR, 16),
        "mbp-satellite": partial(epoch, "satellite", partial(table, "satellite"), 64),
        "mbp-many": partial(epoch, "sonar", SONAR, 16, 256),
        "mbp-search": search,
    }
    CPU_WORKLOADS |= {
        "mbp-cpu": partial(epoch, "sonar on a CPU", SONAR, 16, 1, (50, 550), "cpu"),
        "mbp-accuracy-sonar": partial(accuracies, "sonar"),
        "mbp-accuracy-colic": partial(accuracies, "horse_colic"),
    }
