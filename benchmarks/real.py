"""Whole default calls on real data, as a user would make them: float64 NumPy arrays."""

import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import numpy as np
import scipy.sparse
import tensorly as tl
import torch
from sklearn.decomposition import NMF as ScikitNMF
from tensorly import datasets, decomposition

import warpfit as wf
from benchmarks.measure import Row, call_ms, checked, sweep_ms, timed

DATA = Path(os.environ.get("WARPFIT_DATA", ""))
AMINO = DATA / "tensors/amino_acids.npz"
quietly = partial(warnings.catch_warnings, action="ignore")


def kinetic():
    found = datasets.load_kinetic()
    return np.where(found.missing_values_position, np.nan, found.tensor)


def masked_amino():
    """Without the cells that scattered light reaches."""
    emission, excitation = np.ogrid[250:451, 240:301]
    return np.where(emission > excitation + 10, wf.read(AMINO), np.nan)


TENSORS = {  # each with its rank
    "kinetic": (kinetic, 4),
    "amino acids": (partial(wf.read, AMINO), 3),
    "masked amino": (masked_amino, 3),
    "COVID-19": (lambda: np.asarray(datasets.load_covid19_serology().tensor), 3),
    "T cells": (lambda: np.load(DATA / "genes/tcell_activation.npz")["x"], 3),
}


def error_of(x, dense):
    dense = dense.numpy(force=True) if isinstance(dense, torch.Tensor) else dense
    return float(np.sqrt(np.nansum((x - dense) ** 2) / np.nansum(x**2)))


def by_tensorly(method, x, rank, device="cpu", **options):
    """The dense model comes from a second function, so that it is left out of the time."""
    backend = partial(tl.backend_context, "numpy" if device == "cpu" else "pytorch")
    placed = np.asarray if device == "cpu" else partial(torch.as_tensor, device=device)
    if np.isnan(x).any():
        options["mask"] = placed(np.isfinite(x).astype(float))
    with backend():
        model = getattr(decomposition, method)(placed(np.nan_to_num(x)), rank, **options)

    def dense():
        with backend():
            return model.to_tensor()

    return dense


def bounded_methods(x):
    """Of CP. Only TensorLy's multiplicative updates take a mask."""
    return ["non_negative_parafac", *["non_negative_parafac_hals"] * (not np.isnan(x).any())]


def peer_calls(x, method, nonnegative):
    """TensorLy's functions of the kind, each with its options."""
    if method == "tucker":
        return [("non_negative_tucker_hals" if nonnegative else "tucker", {})]
    if not nonnegative:
        return [("parafac", {})]
    # With a mask, its multiplicative updates diverge from their default start.
    return [(name, {"init": "random"} if np.isnan(x).any() else {}) for name in bounded_methods(x)]


def call(name, nonnegative, device, method="cp", rank=None):
    """The peer is the fastest of TensorLy's functions that end near the best of them."""
    x, rank = TENSORS[name][0](), rank or TENSORS[name][1]
    fit = partial(getattr(wf, method), x, rank, nonnegative=nonnegative, device=device)
    ms, model = call_ms(partial(fit, random_state=0)), fit(random_state=0)
    checked(abs(model.rel_error - error_of(x, model.to_dense())), 1e-9)
    found = {"ours": ms, "sweeps": model.n_iter, "error": model.rel_error}
    for peer, place in {"TensorLy": "cpu", "on PyTorch": "cuda"}.items():
        if place in ("cpu", device):
            runs = []
            for theirs, options in peer_calls(x, method, nonnegative):
                run = partial(by_tensorly, theirs, x, rank, place, random_state=0, **options)
                run(n_iter_max=2, init="random")
                times = [timed(run) for _ in range(3)]
                runs.append((median(ms for ms, _ in times), error_of(x, times[0][1]())))
            least = min(error for _, error in runs)
            found[peer], found[f"{peer} error"] = min(r for r in runs if r[1] <= 1.05 * least)
    return found | {"ratio": found["TensorLy"] / ms}


def summary(title, cases, peer):
    ours, theirs = (geometric_mean(case[key] for case in cases.values()) for key in ("ours", peer))
    return Row(title, ours, {peer: theirs}, note="geometric means", cases=cases)


def calls(device):
    with quietly():
        cases = {"kinetic": call("kinetic", False, device)}
        if device == "cpu":  # where `device="auto"` puts all of these
            for name in ("amino acids", "COVID-19", "T cells"):
                cases[name] = call(name, False, device)
            for name in ("kinetic", "amino acids", "masked amino"):
                cases[f"{name}, non-negative"] = call(name, True, device)
            cases["kinetic, Tucker"] = call("kinetic", False, device, "tucker", [4] * 4)
            bounded = call("amino acids", True, device, "tucker", [3] * 3)
            cases["amino acids, non-negative Tucker"] = bounded
    checked(cases["kinetic"]["error"], min(0.0290, cases["kinetic"]["TensorLy error"]))
    return summary(f"default calls on real tensors, {device}", cases, "TensorLy")


def ranks(name, highest, device):
    options = {"nonnegative": True, "random_state": 0, "device": device, "progress": False}
    select = partial(wf.select_rank, TENSORS[name][0](), range(1, highest + 1), **options)
    with quietly():
        ms, choice = call_ms(select, 3), select()
    note = f"rank {choice.rank}, with error {choice.table['train_error'][choice.rank]:.5f}"
    return Row(f"non-negative select_rank, {name}, ranks 1 to {highest}, {device}", ms, note=note)


def sweep(x, rank, nonnegative):
    start = {"init": "random", "tol": 0, "random_state": 0}

    def ours(sweeps):
        return wf.cp(x, rank, nonnegative=nonnegative, max_iter=sweeps, device="cpu", **start)

    def theirs(method, sweeps):
        return by_tensorly(method, x, rank, n_iter_max=sweeps, **start)

    checked(abs(ours(30).history[0] - error_of(x, ours(1).to_dense())), 1e-9)
    methods = bounded_methods(x) if nonnegative else ["parafac"]
    ms, peer_ms = sweep_ms(ours, 6, 306), min(sweep_ms(partial(theirs, m), 2, 22) for m in methods)
    return {"ours": ms, "TensorLy": peer_ms, "ratio": peer_ms / ms}


def sweeps():
    """The kinetic tensor has its own missing cells. The others lose a tenth at random."""
    cases = {}
    for name in ("amino acids", "COVID-19", "T cells", "kinetic"):
        x, rank = TENSORS[name][0](), TENSORS[name][1]
        whole, hidden = np.nan_to_num(x), np.random.default_rng(0).random(x.shape) < 0.1
        holed = x if np.isnan(x).any() else np.where(hidden, np.nan, x)
        with quietly():
            cases[f"{name}, plain"] = sweep(whole, rank, False)
            cases[f"{name}, masked"] = sweep(holed, rank, False)
            cases[f"{name}, non-negative"] = sweep(whole, rank, True)
            cases[f"{name}, both"] = sweep(holed, rank, True)
    return summary("CP sweeps on real tensors, cpu", cases, "TensorLy")


def to_equal_loss(x, rank, repeats):
    def fit(kind, **options):
        return kind(rank, random_state=0, **options).fit(x)

    ours = partial(fit, wf.NMF, device="cpu")
    runs = [timed(partial(fit, ScikitNMF)) for _ in range(repeats)]
    peer_ms, loss = median(ms for ms, _ in runs), runs[0][1].reconstruction_err_
    lengths = (5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 150, 200)
    enough = next(n for n in lengths if ours(tol=0, max_iter=n).reconstruction_err_ <= loss)
    ms = call_ms(partial(ours, tol=0, max_iter=enough), repeats)
    found = {"ours": ms, "scikit-learn": peer_ms, "ratio": peer_ms / ms, "iterations": enough}
    default = {"default": call_ms(ours, repeats), "its error": ours().reconstruction_err_ / loss}
    return found | default | {"their iterations": runs[0][1].n_iter_}


def nmf():
    rng = np.random.default_rng(0)
    small = rng.random((200, 10)) @ rng.random((10, 100)) + 0.1 * rng.random((200, 100))
    sparse = scipy.sparse.random_array((50_000, 5_000), density=0.01, format="csr", rng=rng)
    enron = wf.read(DATA / "sparse/email-Enron.npz").astype(float).tocsr()
    with quietly():
        cases = {
            "200 x 100, rank 10": to_equal_loss(small, 10, 15),
            "50,000 x 5,000 at 1 %, rank 20": to_equal_loss(sparse, 20, 3),
            "email-Enron, rank 10": to_equal_loss(enron, 10, 3),
            "email-Enron, rank 20": to_equal_loss(enron, 20, 3),
        }
    return summary("NMF to scikit-learn's loss, cpu", cases, "scikit-learn")


def command():
    """The first run has empty caches of compiled kernels."""
    with TemporaryDirectory() as folder:
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"], folder)

        def ms(*words):
            options = {"env": os.environ | caches, "check": True, "capture_output": True}
            return timed(partial(subprocess.run, [sys.executable, *words], **options))[0]

        fit = ("-m", "warpfit", "cp", AMINO, "--rank", "3", "--nonnegative", "-o", f"{folder}/m")
        ms("-c", "import torch")
        first, pairs = ms(*fit), [(ms(*fit), ms("-c", "import torch")) for _ in range(5)]
    ours, torch_alone = (median(times) for times in zip(*pairs, strict=True))
    note = (
        f"{ours - torch_alone:.0f} ms more than importing torch; {first - torch_alone:.0f} at first"
    )
    return Row("warpfit cp amino_acids.npz --rank 3 --nonnegative", ours, note=note)


GPU_WORKLOADS, CPU_WORKLOADS = {}, {}
if "WARPFIT_DATA" in os.environ:
    GPU_WORKLOADS = {
        "real-calls-gpu": partial(calls, "cuda"),
        "real-ranks-gpu": partial(ranks, "kinetic", 6, "cuda"),
    }
    CPU_WORKLOADS = {
        "real-calls": partial(calls, "cpu"),
        "real-ranks": partial(ranks, "masked amino", 5, "cpu"),
        "real-sweeps": sweeps,
        "real-nmf": nmf,
        "real-command": command,
    }
