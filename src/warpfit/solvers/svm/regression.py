"""ε-SVR, in which a sample has two variables: for a target above its tube, and for one below."""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import Duals
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.svm.cache import RowCache
from warpfit.solvers.svm.matrix import KernelMatrix
from warpfit.solvers.svm.plan import Settings, plan_for
from warpfit.solvers.svm.rounds import Solution, outcomes, rounds


def fit_tube(
    matrix: KernelMatrix, bounds: Tensor, settings: Settings, targets: np.ndarray, epsilon: float
) -> Solution:
    """`bounds` has each sample's C."""
    count, level = len(targets), np.sort(targets)[len(targets) // 2]
    plan = plan_for(matrix, np.array([2 * count]), settings, bounds.nbytes)
    limits, zeros, targets = bounds.numpy(force=True), np.zeros(count), targets - level
    halves: dict[str, list[np.ndarray]] = {
        "members": [np.arange(count)] * 2,
        "beta": [zeros, zeros],
        "gradient": [targets - epsilon, targets + epsilon],
        "low": [zeros, -limits],
        "high": [limits, zeros],
    }
    parts = {name: np.concatenate(pair)[None] for name, pair in halves.items()}
    parts["steps"] = np.zeros(1, np.int64)
    duals = Duals(
        **{name: torch.from_numpy(part).to(bounds.device) for name, part in parts.items()}
    )
    with progress_bar("SVR", 1, settings.progress) as update:
        cache = RowCache(matrix, plan)
        rounds(
            duals, cache, plan.set_size, settings, lambda done, turn: update(done, f"round {turn}")
        )
    intercepts, gaps, steps = outcomes(duals).numpy(force=True)
    return Solution(duals.beta.view(2, 1, count).sum(0), intercepts + level, gaps, steps)
