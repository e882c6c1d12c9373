"""Trading a spare component of a fit to a sketch for one that the fit has missed.

ALS often fits a strong component twice and misses a weak one, and then gains too little to go on.
In a sketch, the residual is small enough to be searched.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.data.operands.sketch import SketchOperand
from warpfit.ops.multilinear import mode_products, unfold, without
from warpfit.solvers.als.fit import Als
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.sketching import largest_of_noise
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.driver import Driver
from warpfit.solvers.subspace import eigenpairs, positive_parts

_POWER_STEPS = 2
_LEAST_GAIN = 100  # times `tol`. Fits that differ by less have only stopped at different sweeps
_ROUNDINGS = 100  # of the data: a residual below so many is not searched


def _strongest_component(x: Tensor) -> tuple[float, list[Tensor]]:
    """Its squared weight, and a row for each mode."""
    rows = [eigenpairs((own := unfold(x, mode)) @ own.T)[1][:1] for mode in range(x.ndim)]
    for mode in [*range(x.ndim)] * _POWER_STEPS:
        fibre = mode_products(x, without(rows, mode)).view(1, -1)
        rows[mode] = fibre / (weight := float(fibre.norm()) or math.ulp(0))
    return weight**2, rows


def _has_missed(sketch: SketchOperand, fit: State) -> bool:
    gain, _ = _strongest_component(sketch.residual_core(*fit.as_start()))
    variance = fit.loss * sketch.squared_norm / math.prod(sketch.data_shape)
    of_noise = largest_of_noise(sketch.data_shape) * variance
    rounding = (_ROUNDINGS * sketch.noise) ** 2 * sketch.squared_norm
    return sketch.shards.group.any(gain > of_noise + rounding)


def _exchanged(sketch: SketchOperand, fit: State, settings: Settings) -> State:
    """The others first settle without the least useful, or the new one would take its place."""

    def fitted(weights: Tensor, factors: list[Tensor]) -> State:
        return Driver().fit(Als(sketch, settings, iter([Start(weights, factors)]), 1))[0]

    (weights, factors), kept = fit.as_start(), fit.unique_squares().argsort()[1:]
    weights, factors = fitted(weights[kept], [rows[kept] for rows in factors]).as_start()
    _, found = _strongest_component(sketch.residual_core(weights, factors))
    for mode, row in enumerate(sketch.expanded(found, range(len(found)))):
        new = positive_parts(row) if mode in settings.nonnegative else row
        factors[mode] = torch.cat([factors[mode], new])
    return fitted(pad(weights, (0, 1)), factors)


def improved(sketch: SketchOperand, fit: State, settings: Settings) -> State:
    """While exchanges lower the loss. The result then has the history of its last fit."""
    for _ in range(fit.weights.shape[1] - 1):
        if not _has_missed(sketch, fit):
            break
        other = _exchanged(sketch, fit, settings)
        if sketch.shards.group.any(other.loss >= fit.loss * (1 - _LEAST_GAIN * settings.tol)):
            break
        fit = other
    return fit
