"""The arithmetic of units in NumPy. reference.py has the same in PyTorch."""

from collections.abc import Callable

import numpy as np
from scipy.special import xlogy


def _logistic(scores: np.ndarray) -> None:
    np.exp(np.negative(scores, out=scores), out=scores)
    scores += 1
    np.reciprocal(scores, out=scores)


# Each overwrites its argument.
ACTIVATE: dict[str, Callable[[np.ndarray], object]] = {
    "identity": lambda scores: None,
    "logistic": _logistic,
    "tanh": lambda scores: np.tanh(scores, out=scores),
    # Against a row, since NumPy has no SIMD loop for the maximum with a number.
    "relu": lambda scores: np.maximum(scores, np.zeros(scores.shape[1], scores.dtype), out=scores),
    "exp": lambda scores: np.exp(scores, out=scores),
}
# From the units' outputs.
DERIVATIVES: dict[str, Callable[[np.ndarray], np.ndarray | int]] = {
    "identity": lambda y: 1,
    "logistic": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
    "relu": lambda y: y > 0,
}


def compare(activation: str, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each cell's loss. The scores become its gradient: the outputs less the targets."""
    if activation == "softmax":
        scores -= scores.max(1, keepdims=True)
        powers = np.exp(scores)
        totals = powers.sum(1, keepdims=True)
        losses = (np.log(totals) - scores) * targets
        np.divide(powers, totals, out=scores)
    elif activation == "logistic":
        losses = np.log1p(np.exp(-abs(scores))) + scores * ((scores > 0) - targets)
        _logistic(scores)
    elif activation == "exp":
        losses = xlogy(targets, targets) - targets * scores - targets
        losses += np.exp(scores, out=scores)
    else:
        losses = np.square(scores - targets) / 2
    scores -= targets
    return losses
