"""From pairs to classes. Pairs go (0, 1), (0, 2), ..., and a positive value favours the first."""

import math

import torch
from torch import Tensor


def by_pair(parts: Tensor) -> Tensor:
    """Add up `(rows, classes, classes − 1)`: each class's part against each other in turn."""
    first, second = torch.triu_indices(parts.shape[1], parts.shape[1], 1, device=parts.device)
    return parts[:, first, second - 1] + parts[:, second, first]


def as_table(for_first: Tensor, for_second: Tensor) -> Tensor:
    """`(rows, classes, classes)`: what each class has against each other."""
    classes = math.isqrt(2 * for_first.shape[1]) + 1
    first, second = torch.triu_indices(classes, classes, 1, device=for_first.device)
    table = for_first.new_zeros(len(for_first), classes, classes)
    table[:, first, second], table[:, second, first] = for_first, for_second
    return table


def _by_class(for_first: Tensor, for_second: Tensor) -> Tensor:
    return as_table(for_first, for_second).sum(2)


def votes(decisions: Tensor) -> Tensor:
    return _by_class(decisions > 0, decisions <= 0)


def ranking(decisions: Tensor) -> Tensor:
    """The votes, plus less than a third of one for the margins: scikit-learn's "ovr"."""
    margins = _by_class(decisions, -decisions)
    return _by_class(decisions >= 0, decisions < 0) + margins / (3 * (margins.abs() + 1))
