"""`SVC`'s parameters, checked and resolved."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.solvers.kernel_space import Kernel

KERNELS = ("linear", "poly", "rbf", "sigmoid", "ukf")
_CELLS_AT_ONCE = 1 << 22


def _variance(x: Tensor) -> float:
    """Of all the cells, in float64."""
    blocks = x.flatten().split(_CELLS_AT_ONCE)
    mean = torch.stack([block.sum(dtype=torch.float64) for block in blocks]).sum() / x.numel()
    return float(sum((block - mean[None]).square_().sum() for block in blocks)) / x.numel()


def kernel_for(x: Tensor, kind: Any, gamma: Any, coef0: Any, degree: Any) -> Kernel:
    if isinstance(gamma, str):
        scaled = checks.one_of(gamma, "gamma", ["scale", "auto"], "a number") == "scale"
        gamma = 1 / (x.shape[1] * ((scaled and _variance(x)) or 1))
    else:
        gamma = checks.non_negative(gamma, "gamma")
    if not (isinstance(coef0, Real) and math.isfinite(coef0)):
        raise ValueError(f"coef0 must be a finite number, not {coef0!r}")
    if checks.one_of(kind, "kernel", KERNELS) == "linear":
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


def most_steps(max_iter: Any, samples: int) -> int:
    if checks.at_least(max_iter, "max_iter", -1) == -1:
        return max(10**7, 100 * samples)
    return min(int(max_iter), 2**62)


def cache_bytes(cache_size: Any) -> int | None:
    if cache_size is None:
        return None
    return math.ceil(checks.positive(cache_size, "cache_size") * 2**20)
