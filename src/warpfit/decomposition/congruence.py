"""How alike the components of CP models are."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from warpfit.solvers.als.state import State

ALIKE = 0.9


def congruences(factors: Sequence[Tensor], fits: Sequence[State]) -> np.ndarray:
    """`(fits, rank, rank)`: the product of the cosines with each of a fit's components, unsigned.

    `factors` are `(size, rank)`. A component at zero is like no other.
    """
    device, product = fits[-1].weights.device, torch.ones((), dtype=torch.float64)
    for mode, factor in enumerate(factors):
        theirs = torch.cat([fit.factors[mode].to(device) for fit in fits])
        product = product * (normalize(factor.T.to(theirs)) @ theirs.mT)
    alive = torch.stack([fit.weights.to(device) > 0 for fit in fits])
    return (product.abs() * alive).numpy(force=True)


def recurrence(factors: Sequence[Tensor], fits: Sequence[State]) -> np.ndarray:
    """For each component of `factors`, the share of `fits` that have one like it."""
    return (congruences(factors, fits).max(2) >= ALIKE).mean(0)
