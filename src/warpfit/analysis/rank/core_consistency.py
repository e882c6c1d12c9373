"""Bro and Kiers's diagnostic of a CP model."""

import math

import torch

from warpfit.data.operands.protocols import TtmOperand
from warpfit.ops.multilinear import mode_products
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
    factors, ideal = (
        [factor[0].double() for factor in fit.factors],
        weights.new_zeros([rank] * order),
    )
    ideal[(torch.arange(rank),) * order] = weights
    data = operand.missing.filled(ideal, factors) if operand.missing else operand
    projected = data.ttm_chain([factor[0] for factor in fit.factors]).double().cpu()
    # Only the residual counts, so a mode that is shorter than the rank does no harm.
    grams, shares = [(f @ f.T).cpu() for f in factors], weights.cpu() ** (-1 / order)
    misfit = projected - mode_products(ideal.cpu(), grams)
    solvers = [
        shares.nan_to_num(posinf=0)[:, None] * torch.linalg.pinv(gram, hermitian=True)
        for gram in grams
    ]
    return max(100 * (1 - float(mode_products(misfit, solvers).square().sum()) / rank), LEAST)
