"""The parameters of `SVC` and `SVR`, checked and resolved."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from warpfit.data.inputs import checks
from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.runtime.cpu.views import library_and_views
from warpfit.runtime.memory import parse_budget
from warpfit.solvers.kernel_space import Kernel
from warpfit.solvers.svm.plan import Settings

KERNELS = ("linear", "poly", "rbf", "sigmoid", "ukf", "precomputed")
_CELLS_AT_ONCE = 1 << 22


def _variance(x: Rows) -> float:
    """Of all the cells, in float64."""
    stored, cells = x.values if isinstance(x, SparseRows) else x.flatten(), math.prod(x.shape)
    xp, (stored,) = library_and_views(stored)
    blocks = [stored[i : i + _CELLS_AT_ONCE] for i in range(0, len(stored), _CELLS_AT_ONCE)]
    with np.errstate(over="ignore", invalid="ignore"):  # the frame refuses such data
        mean = sum(float(block.sum(dtype=xp.float64)) for block in blocks) / cells
        squares = sum(
            float(((xp.asarray(b, dtype=xp.float64, device=b.device) - mean) ** 2).sum())
            for b in blocks
        )
    return (squares + (cells - len(stored)) * mean * mean) / cells


def bounds_for(C: Any, weights: np.ndarray) -> np.ndarray:
    """Each sample's bound. `C` may be infinite, but a sample of no weight is still left out."""
    penalty = math.inf if isinstance(C, Real) and float(C) == math.inf else checks.positive(C, "C")
    return np.multiply(penalty, weights, out=np.zeros(len(weights)), where=weights > 0)


def kernel_for(x: Rows, kind: Any, gamma: Any, coef0: Any, degree: Any) -> Kernel:
    if callable(kind) or checks.one_of(kind, "kernel", KERNELS, "a function") == "precomputed":
        return Kernel("precomputed")
    if isinstance(gamma, str):
        scaled = checks.one_of(gamma, "gamma", ["scale", "auto"], "a number") == "scale"
        gamma = 1 / (x.shape[1] * ((scaled and kind != "linear" and _variance(x)) or 1))
    else:
        gamma = checks.non_negative(gamma, "gamma")
    if not (isinstance(coef0, Real) and math.isfinite(coef0)):
        raise ValueError(f"coef0 must be a finite number, not {coef0!r}")
    if kind == "linear":
        return Kernel("linear")
    if kind == "poly" and checks.at_least(degree, "degree", 0) > 1000:
        raise ValueError(f"degree must be at most 1000, not {degree}")
    return Kernel(str(kind), gamma, float(coef0), checks.non_negative(degree, "degree"))


def class_weights(given: Any, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if not isinstance(given, Mapping):
        if checks.one_of(given, "class_weight", [None, "balanced"], "a dict") is None:
            return np.ones(len(classes))
        return len(labels) / (len(classes) * np.bincount(labels))
    names = classes.tolist()
    # A fold may lack a class. A label that is unknown while another has no weight is a typo.
    if (unknown := [key for key in given if key not in names]) and not given.keys() >= {*names}:
        raise ValueError(
            f"class_weight has {unknown[:5]}, which are not among the classes {classes}"
        )
    return np.array(
        [checks.non_negative(given.get(name, 1), "each class_weight") for name in names]
    )


def settings_for(model: Any, samples: int) -> Settings:
    steps, cache = min(checks.at_least(model.max_iter, "max_iter", -1), 2**62), model.cache_size
    return Settings(
        tol=checks.positive(model.tol, "tol"),
        most_steps=max(10**7, 100 * samples) if steps == -1 else steps,
        cache_bytes=cache
        if cache is None
        else math.ceil(checks.positive(cache, "cache_size") * 2**20),
        budget=parse_budget(model.max_memory),
        progress=model._progress,
    )
