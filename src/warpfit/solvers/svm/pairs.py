"""One class against one. Samples are sorted by class, and a pair's first class is the positive."""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import Duals
from warpfit.runtime.cpu.views import library_and_views
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.svm import probability
from warpfit.solvers.svm.cache import RowCache
from warpfit.solvers.svm.matrix import KernelMatrix
from warpfit.solvers.svm.plan import Settings, plan_for
from warpfit.solvers.svm.rounds import Solution, outcomes, rounds


def _duals(pairs: np.ndarray, sizes: np.ndarray, bounds: Tensor) -> Duals:
    starts, size, length = (sizes.cumsum() - sizes)[pairs], sizes[pairs[:, 0]], sizes[pairs].sum(1)
    layout = np.stack([starts[:, 0], starts[:, 1] - size, size, length])[..., None]
    xp, (limits,) = library_and_views(bounds)
    first, second, size, stop = xp.asarray(layout, device=limits.device)
    place = xp.arange(int(length.max()), device=limits.device)
    is_positive = place < size
    members = xp.where(place < stop, xp.where(is_positive, first, second) + place, len(limits) - 1)
    limits = xp.where(place < stop, limits[members], 0)
    zeros = xp.zeros_like(limits)
    low, high = xp.where(is_positive, zeros, -limits), xp.where(is_positive, limits, zeros)
    parts = members, zeros, zeros + 2 * is_positive - 1, low, high, 0 * size[:, 0]
    return Duals(*(torch.as_tensor(part, device=bounds.device) for part in parts))


def _store_coefficients(coefficients: Tensor, pairs: np.ndarray, duals: Duals) -> None:
    """A variable of one class goes in the row for the other."""
    xp, (table, beta, members) = library_and_views(coefficients, duals.beta, duals.members)
    (first, second), is_used = xp.asarray(pairs.T[..., None], device=beta.device), beta != 0
    table[xp.where(beta > 0, second - 1, first)[is_used], members[is_used]] = beta[is_used]


def fit_pairs(
    matrix: KernelMatrix, bounds: Tensor, settings: Settings, sizes: np.ndarray, seed: int | None
) -> Solution:
    """`sizes` has each class's samples, and `bounds` each sample's C. An empty class never wins.

    With a `seed` for the folds, each pair gets a sigmoid too.
    """
    pairs = np.argwhere(np.less.outer(order := np.arange(len(sizes)), order))
    contested = np.flatnonzero(sizes[pairs].all(1))
    each = 1 if seed is None else 1 + probability.FOLDS  # problems of a pair
    lengths = sizes[pairs[contested]].sum(1)
    plan = plan_for(matrix, lengths, settings, len(sizes) * bounds.nbytes, each)
    coefficients, cache = bounds.new_zeros(len(sizes) - 1, len(bounds)), RowCache(matrix, plan)
    # For each pair: its intercept, gap, steps, and the slope and offset of its sigmoid.
    table, done = np.zeros((5, len(pairs))), 0
    table[0] = np.sign(sizes[pairs[:, 0]] - sizes[pairs[:, 1]])
    with progress_bar("SVC", len(contested), settings.progress) as update:

        def tick(solved: int, turn: int) -> None:
            update(done + solved // each, "pairs of classes")

        for group in plan.groups:
            numbers = contested[group]
            problems = duals = _duals(pairs[numbers], sizes, bounds)
            if seed is not None:
                folds = probability.folds_for(lengths[group], seed, bounds.device)
                problems = probability.with_folds(duals, folds)
            rounds(problems, cache, plan.set_size, settings, tick)
            found = outcomes(problems)
            table[:3, numbers] = found.numpy(force=True)[:, ::each]
            if seed is not None:
                decisions = probability.held_out_decisions(
                    problems, found[0], duals.gradient, folds
                )
                sigmoids = probability.fit_sigmoids(decisions, duals.gradient * (folds >= 0))
                table[3:, numbers] = sigmoids.numpy(force=True)
                duals = Duals(*(part[::each].contiguous() for part in problems))
            _store_coefficients(coefficients, pairs[numbers], duals)
            done += len(group)
    solution = Solution(coefficients, table[0], table[1], table[2].astype(np.int64))
    return solution if seed is None else solution._replace(sigmoids=table[3:])
