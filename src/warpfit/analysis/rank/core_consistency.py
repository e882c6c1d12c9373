"""Bro and Kiers's diagnostic of a CP model."""

import math

import torch

from warpfit.data.operands.protocols import TtmOperand
from warpfit.ops.multilinear import diagonal_core, mode_products
from warpfit.solvers.als.state import State

_MOST_CELLS = 1 << 24
LEAST = -100.0  # anything near or below 0 rejects a model, and how far below is rounding error


def core_consistency(operand: TtmOperand, fit: State) -> float:
    """100 if the best Tucker core for the model's factors is its diagonal one, and less if not.

    Missing cells take the model's values. It is NaN for a matrix, or a core too large to form.
    """
    weights, order = fit.weights[0], len(operand.shape)
    rank = len(weights)
    if (
        sum(size > 1 for size in operand.shape) < 3
        or rank**order > _MOST_CELLS
        or not weights.any()
    ):
        return math.nan
    factors = [factor[0] for factor in fit.factors]
    # Only the residual counts, so a mode that is shorter than the rank does no harm.
    grams, shares = (
        [(f.double() @ f.double().T).cpu() for f in factors],
        weights.cpu() ** (-1 / order),
    )
    if operand.missing:
        misfit = operand.missing.residual_chain(weights, factors).cpu()
    else:
        ideal = mode_products(diagonal_core(weights.cpu(), order), grams)
        misfit = operand.ttm_chain(factors).cpu() - ideal
    solvers = [
        shares.nan_to_num(posinf=0)[:, None] * torch.linalg.pinv(gram, hermitian=True)
        for gram in grams
    ]
    return max(100 * (1 - float(mode_products(misfit, solvers).square().sum()) / rank), LEAST)
