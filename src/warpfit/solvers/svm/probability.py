"""Platt's sigmoid on each pair's held-out decision values, and then pairwise coupling."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import Duals
from warpfit.runtime.cpu.views import library_and_views
from warpfit.solvers.svm.votes import as_table

FOLDS = 5
_NEWTON_STEPS, _HALVINGS = 100, 34
_FLAT_GRADIENT, _RIDGE, _SUFFICIENT_FALL = 1e-5, 1e-12, 1e-4
_LEAST_CHANCE = 1e-7  # of a class within a pair, which keeps logarithms finite


def folds_for(lengths: np.ndarray, seed: int, device: torch.device) -> Tensor:
    """Each variable's fold, or −1 for padding. They are those that scikit-learn's LIBSVM draws."""
    from warpfit.ops.smo.shuffle import deal

    words = np.random.RandomState(seed).randint(2**32, size=lengths.max(), dtype=np.uint32)
    return torch.from_numpy(deal(lengths, words.astype(np.int64), FOLDS)).to(device)


def with_folds(duals: Duals, folds: Tensor) -> Duals:
    """Each problem, and after it one for each fold, in which that fold's variables stay at zero."""
    numbers = torch.arange(-1, FOLDS, device=folds.device)[:, None]
    is_held_out = (folds[:, None] == numbers).flatten(0, 1)
    problems = Duals(*(part.repeat_interleave(1 + FOLDS, 0) for part in duals))
    problems.low.masked_fill_(is_held_out, 0)
    problems.high.masked_fill_(is_held_out, 0)
    return problems


def held_out_decisions(solved: Duals, intercepts: Tensor, labels: Tensor, folds: Tensor) -> Tensor:
    """The rounds have kept their gradients, y − Kβ, up to date with all the others."""
    offsets = (intercepts[:, None] - solved.gradient).view(len(folds), 1 + FOLDS, -1)
    return labels + offsets.gather(1, folds[:, None].long() + 1)[:, 0]


def fit_sigmoids(all_decisions: Tensor, all_labels: Tensor) -> Tensor:
    """Two rows, A and B: a pair's first class has the chance 1 / (1 + exp(A·decision + B)).

    Labels are ±1, or 0 for padding. It is Newton's method with a line search, on Platt's targets,
    which stop short of 0 and 1.
    """
    xp, (decisions, labels) = library_and_views(all_decisions, all_labels)
    counts, zeros = abs(labels), xp.zeros_like(labels)
    positives, negatives = ((counts * (labels == sign)).sum(1)[:, None] for sign in (1, -1))
    targets = xp.where(labels > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def evaluate(sigmoids: Any) -> tuple[Any, Any]:
        """The chances, and each pair's loss."""
        scores = sigmoids[0, :, None] * decisions + sigmoids[1, :, None]
        surprises = xp.logaddexp(zeros, scores)
        return xp.exp(-surprises), (counts * (surprises - (1 - targets) * scores)).sum(1)

    def moments(terms: Any, count: int) -> Any:
        """The sums of the terms times the decisions to the powers `count` − 1, down to 0."""
        return xp.stack([(terms * decisions**power).sum(1) for power in reversed(range(count))])

    sigmoids = xp.stack([0 * positives, xp.log((negatives + 1) / (positives + 1))])[..., 0]
    (chances, losses), is_going = evaluate(sigmoids), positives[:, 0] > 0
    for _ in range(_NEWTON_STEPS):
        gradient = moments(counts * (targets - chances), 2)
        is_going &= xp.amax(abs(gradient), 0) >= _FLAT_GRADIENT
        if not is_going.any():
            break
        aa, ab, bb = moments(counts * chances * (1 - chances), 3)
        aa, bb = aa + _RIDGE, bb + _RIDGE
        step = xp.stack([ab * gradient[1] - bb * gradient[0], ab * gradient[0] - aa * gradient[1]])
        step = step * is_going / (aa * bb - ab * ab).clip(_RIDGE**2)
        for _ in range(_HALVINGS):
            chances, tried = evaluate(sigmoids + step)
            is_short = is_going & ~(tried < losses + _SUFFICIENT_FALL * (gradient * step).sum(0))
            if not is_short.any():
                break
            step = xp.where(is_short, step / 2, step)
        is_going &= ~is_short  # rounding has ended those
        sigmoids, losses = sigmoids + step * is_going, tried
    return torch.as_tensor(sigmoids, device=all_labels.device)


def couple(chances: Tensor) -> Tensor:
    """The classes' probabilities that best agree with each pair's chance of its first class.

    They minimise Σ (rⱼᵢ pᵢ − rᵢⱼ pⱼ)² = pᵀQp at a sum of 1, so they are a multiple of (Q + 11ᵀ)⁻¹1.
    """
    chances = chances.clamp(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    if chances.shape[1] == 1:
        return torch.cat([chances, 1 - chances], 1)
    table = as_table(chances, 1 - chances)
    normal = table.square().sum(1).diag_embed().sub_(table * table.mT).add_(1)
    found = torch.linalg.solve(normal, torch.ones_like(normal[..., :1]))[..., 0]
    found.clamp_(min=_LEAST_CHANCE**2)
    return found / found.sum(1, keepdim=True)
