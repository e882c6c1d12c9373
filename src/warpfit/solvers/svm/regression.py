"""ε-SVR, in which a sample has two variables: for a target above its tube, and for one below."""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import Duals
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.svm.cache import RowCache
from warpfit.solvers.svm.matrix import KernelMatrix
from warpfit.solvers.svm.plan import Settings, plan_for
from warpfit.solvers.svm.rounds import Solution, intercepts_and_gaps, rounds


def fit_tube(
    matrix: KernelMatrix, bounds: Tensor, settings: Settings, targets: Tensor, epsilon: float
) -> Solution:
    """`bounds` has each sample's C."""
    count, zeros, level = len(targets), torch.zeros_like(bounds), targets.median()
    plan = plan_for(matrix, np.array([2 * count]), settings, bounds.nbytes)
    members, targets = torch.arange(count, device=bounds.device), targets - level
    duals = Duals(
        members.repeat(1, 2),
        beta=zeros.repeat(1, 2),
        gradient=torch.cat([targets - epsilon, targets + epsilon])[None],
        low=torch.cat([zeros, -bounds])[None],
        high=torch.cat([bounds, zeros])[None],
        steps=members.new_zeros(1),
    )
    with progress_bar("SVR", 1, settings.progress) as update:
        cache = RowCache(matrix, plan)
        rounds(
            duals, cache, plan.set_size, settings, lambda done, turn: update(done, f"round {turn}")
        )
    intercepts, gaps = intercepts_and_gaps(duals)
    return Solution(
        duals.beta.view(2, count).sum(0, keepdim=True), intercepts + level, gaps, duals.steps
    )
