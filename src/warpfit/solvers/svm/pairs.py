"""One class against one. Samples are sorted by class, and a pair's first class is the positive."""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import Duals
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.svm import probability
from warpfit.solvers.svm.cache import RowCache
from warpfit.solvers.svm.matrix import KernelMatrix
from warpfit.solvers.svm.plan import Settings, plan_for
from warpfit.solvers.svm.rounds import Solution, intercepts_and_gaps, rounds


def _duals(pairs: np.ndarray, sizes: np.ndarray, bounds: Tensor) -> Duals:
    starts, size, length = (sizes.cumsum() - sizes)[pairs], sizes[pairs[:, 0]], sizes[pairs].sum(1)
    layout = np.stack([starts[:, 0], starts[:, 1] - size, size, length])[..., None]
    first, second, size, stop = torch.from_numpy(layout).to(bounds.device)
    place = torch.arange(length.max(), device=bounds.device)
    is_positive, is_padding = place < size, place >= stop
    members = first.where(is_positive, second).add_(place).clamp_(max=len(bounds) - 1)
    limits = bounds[members].masked_fill_(is_padding, 0)
    return Duals(
        members,
        beta=torch.zeros_like(limits),
        gradient=is_positive.double().mul_(2).sub_(1),
        low=limits.neg().masked_fill_(is_positive, 0),
        high=limits.where(is_positive, 0),
        steps=members.new_zeros(len(pairs)),
    )


def _store_coefficients(coefficients: Tensor, pairs: np.ndarray, duals: Duals) -> None:
    """A variable of one class goes in the row for the other. Padding adds nothing."""
    first, second = torch.from_numpy(pairs.T[..., None]).to(coefficients.device)
    places = (
        first.where(duals.beta <= 0, second - 1).mul_(coefficients.shape[1]).add_(duals.members)
    )
    coefficients.view(-1).index_add_(0, places.view(-1), duals.beta.flatten())


def fit_pairs(
    matrix: KernelMatrix, bounds: Tensor, settings: Settings, sizes: np.ndarray, seed: int | None
) -> Solution:
    """`sizes` has each class's samples, and `bounds` each sample's C. An empty class never wins.

    With a `seed` for the folds, each pair gets a sigmoid too.
    """
    pairs = np.argwhere(np.less.outer(order := np.arange(len(sizes)), order))
    contested, each = (
        np.flatnonzero(sizes[pairs].all(1)),
        1 if seed is None else 1 + probability.FOLDS,
    )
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
            found = torch.stack([*intercepts_and_gaps(problems), problems.steps])
            table[:3, numbers] = found[:, ::each].numpy(force=True)
            if seed is not None:
                decisions = probability.held_out_decisions(
                    problems, found[0], duals.gradient, folds
                )
                sigmoids = probability.fit_sigmoids(decisions, duals.gradient * (folds >= 0))
                table[3:, numbers] = sigmoids.T.numpy(force=True)
                duals = Duals(*(part[::each].contiguous() for part in problems))
            _store_coefficients(coefficients, pairs[numbers], duals)
            done += len(group)
    intercepts, gaps, steps = torch.from_numpy(table[:3])
    return Solution(
        coefficients, intercepts, gaps, steps.long(), table[3:, : len(pairs) * (each > 1)]
    )
