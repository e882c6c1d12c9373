"""Fits that must come out the same however their data is held, and a way to run torchrun."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from unittest.mock import patch

import numpy as np
import scipy.sparse as sp

import warpfit as wf
from tests.helpers import dense, dense_model, distance, low_rank
from warpfit.solvers.als import sketching

SHAPE = (23, 19, 17)
X = low_rank(SHAPE, noise=0.05)
MATRIX = low_rank((61, 47), 4, noise=0.05).clip(0.01)
SEEN = np.random.default_rng(1).random(SHAPE) > 0.2
START = [np.random.default_rng(2).random((size, 3)) for size in SHAPE]


def with_gaps(x):
    return np.where(np.random.default_rng(3).random(x.shape) > 0.15, x, np.nan)


def hard(shape, rank, noise=0.1):
    """Any two components have a cosine of 0.8 in every mode."""
    rng, mix = np.random.default_rng(0), np.linalg.cholesky(0.8 + 0.2 * np.eye(rank)).T
    x = dense(np.ones(rank), [np.linalg.qr(rng.normal(size=(n, rank))).Q @ mix for n in shape])
    return x + rng.normal(0, noise * np.sqrt(np.mean(x**2)), shape)


@contextmanager
def sketching_always():
    """Meanwhile, a sketch pays at any size. Yields a list of whether each one was kept."""
    kept, sketch_of = [], sketching.sketch_of

    def noted(*arguments):
        kept.append((sketch := sketch_of(*arguments)) is not None)
        return sketch

    with patch.multiple(sketching, sketch_of=noted, pays=lambda _, widths, *__: any(widths)):
        yield kept


def cp(x, rank=3, **options):
    model = wf.cp(x, rank, **{"max_iter": 14, "tol": 0, "random_state": 0} | options)
    return [
        dense_model(model),
        model.history,
        *(p for p in (model.center, model.scale) if p is not None),
    ]


def tucker(x, rank=(3, 4, 3), **options):
    model = wf.tucker(x, rank, **{"max_iter": 8, "tol": 0, "random_state": 0} | options)
    return [dense_model(model), model.history, np.array(model.rank)]


def nmf(x, **options):
    model = wf.NMF(**{"n_components": 4, "max_iter": 25, "tol": 0, "random_state": 0} | options)
    return [model.fit_transform(x), model.components_, model.reconstruction_err_, model.n_iter_]


def ranks(x, **options):
    fixed = {"n_init": 2, "max_iter": 15, "tol": 0, "random_state": 0}
    choice = wf.select_rank(x, [1, 2], **fixed | options)
    return [*choice.table.dropna(axis=1).to_numpy().T, np.array(choice.rank)]


FITS = {
    "cp": (cp, X, {}),
    "cp until it stops": (cp, X, {"tol": 1e-4, "max_iter": 500}),
    "cp restarts": (cp, X, {"n_init": 3, "init": "random", "ridge": 1e-3}),
    "cp of long modes": (cp, low_rank((50, 45, 6), noise=0.05), {"rank": 2}),
    "cp of a matrix": (cp, MATRIX, {}),
    "cp of four modes": (cp, low_rank((9, 8, 11, 10), noise=0.05), {}),
    "cp non-negative": (cp, X - 0.3, {"nonnegative": True}),
    "cp with one free mode": (cp, X, {"init": START, "fixed_modes": [0, 2]}),
    "cp with NaN": (cp, with_gaps(X), {}),
    "cp with a mask": (cp, X, {"mask": SEEN}),
    "cp with both": (cp, with_gaps(X), {"mask": SEEN, "scale": 0}),
    "cp centred": (cp, X, {"center": 0, "scale": 1}),
    "cp of huge values": (cp, X * 1e200, {"center": 2}),
    "cp of counts": (cp, with_gaps(X.clip(0)), {"loss": "poisson", "n_init": 2}),
    "cp constrained": (  # on the one mode that no check shards
        cp,
        low_rank((13, 11, 8, 7), noise=0.05),
        {"constraints": {2: wf.constraints.Smooth(2)}, "nonnegative": [2]},
    ),
    "tucker": (tucker, X, {}),
    "tucker of long modes": (tucker, low_rank((70, 40, 6), noise=0.05), {"rank": 2}),
    "tucker by error": (tucker, X, {"rank": None, "rel_error": 0.06}),
    "tucker with a whole mode": (tucker, X, {"rank": (None, 3, 3), "init": "random"}),
    "tucker non-negative": (tucker, X, {"rank": 3, "nonnegative": True}),
    "tucker with NaN": (tucker, with_gaps(X), {"rank": (3, None, 3)}),
    "tucker with a mask": (tucker, X, {"rank": 3, "mask": SEEN, "nonnegative": [0, 1]}),
    "nmf": (nmf, MATRIX, {}),
    "nmf until it stops": (nmf, MATRIX, {"tol": 1e-2, "max_iter": 500}),
    "nmf restarts": (nmf, MATRIX, {"n_init": 3, "alpha_W": 1e-3, "shuffle": True}),
    "nmf multiplicative": (nmf, MATRIX, {"solver": "mu"}),
    "nmf kl": (nmf, MATRIX, {"solver": "mu", "beta_loss": 1, "tol": 1e-2, "max_iter": 500}),
    "nmf is": (nmf, MATRIX, {"solver": "mu", "beta_loss": 0, "init": "random"}),
    "nmf with NaN": (nmf, with_gaps(MATRIX), {}),
    "nmf kl with NaN": (nmf, with_gaps(MATRIX), {"solver": "mu", "beta_loss": 1}),
}


def thinned(x):
    """As COO with its entries in no order, and some of them in two parts."""
    rng = np.random.default_rng(4)
    entries = sp.coo_array(np.where(rng.random(x.shape) < 0.4, x, 0))
    picks = rng.permutation(entries.nnz + 50) % entries.nnz
    values = entries.data[picks] / np.bincount(picks)[picks]
    return sp.coo_array((values, tuple(index[picks] for index in entries.coords)), x.shape)


# Those that take sparse data as it is.
SPARSE_FITS = {
    name: (fit, thinned(x), options)
    for name, (fit, x, options) in FITS.items()
    if not ("rel_error" in options or options.get("beta_loss") == 0)
} | {"cp of stored entries": (cp, thinned(X), {"mask": "stored", "ridge": 1e-3})}
FITS_OF_ANY_DATA = FITS | {f"sparse {name}": fit for name, fit in SPARSE_FITS.items()}


def fitted(name, held=lambda x: x, **more):
    fit, x, options = FITS_OF_ANY_DATA[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the CP model is degenerate")
        return fit(held(x), **options | more)


def difference(found, expected):
    return np.max([distance(a, b) for a, b in zip(found, expected, strict=True)])


def torchrun(processes, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={processes}", "--local-addr=127.0.0.1", *map(str, arguments)]
    paths = [str(Path(__file__).parents[1]), *map(os.path.abspath, sys.path)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, env=env) as job:
        try:
            output = job.communicate(timeout=500)
        finally:
            job.terminate()  # unlike a kill, this lets torchrun end its processes
    return subprocess.CompletedProcess(command, job.returncode, *output)
