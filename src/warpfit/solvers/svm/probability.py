"""Platt's sigmoid on each pair's held-out decision values, and then pairwise coupling."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from warpfit.ops.smo.duals import Duals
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


def fit_sigmoids(decisions: Tensor, labels: Tensor) -> Tensor:
    """A row (A, B) for each pair: its first class has the chance 1 / (1 + exp(A·decision + B)).

    `labels` are ±1, or 0 for padding. It is Newton's method with a line search, on Platt's targets,
    which stop short of 0 and 1.
    """
    counts, inputs = labels.abs(), torch.stack([decisions, torch.ones_like(decisions)], 1)
    positives, negatives = ((labels == sign).sum(1, keepdim=True).double() for sign in (1, -1))
    targets = torch.where(labels > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def evaluate(sigmoids: Tensor) -> tuple[Tensor, Tensor]:
        scores = torch.addcmul(sigmoids[:, 1:], sigmoids[:, :1], decisions)
        return scores, (softplus(scores, threshold=40) - (1 - targets) * scores).mul_(counts).sum(1)

    sigmoids = torch.cat([0 * positives, ((negatives + 1) / (positives + 1)).log()], 1)
    (scores, losses), is_going = evaluate(sigmoids), torch.ones_like(counts[:, 0], dtype=torch.bool)
    for _ in range(_NEWTON_STEPS):
        chances = (-scores).sigmoid()
        gradient = (inputs * (counts * (targets - chances))[:, None]).sum(2)
        curvatures = inputs * (counts * chances * (1 - chances))[:, None]
        hessian = (curvatures[:, None] * inputs[:, :, None]).sum(3)
        is_going &= gradient.abs().amax(1) >= _FLAT_GRADIENT
        if not is_going.any():
            break
        diagonal, cross = hessian.diagonal(0, 1, 2) + _RIDGE, hessian[:, 0, 1:]
        step = cross * gradient.flip(1) - diagonal.flip(1) * gradient
        step = (step / (diagonal.prod(1, keepdim=True) - cross**2)).where(is_going[:, None], 0)
        for _ in range(_HALVINGS):
            scores, tried = evaluate(sigmoids + step)
            is_short = is_going & ~(tried < losses + _SUFFICIENT_FALL * (gradient * step).sum(1))
            if not is_short.any():
                break
            step = step.where(~is_short[:, None], step / 2)
        is_going &= ~is_short  # rounding has ended those
        sigmoids, losses = sigmoids + step.where(is_going[:, None], 0), tried
    return sigmoids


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
