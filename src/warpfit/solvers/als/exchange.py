"""Trading a spare component of a fit to a sketch for one that the fit has missed.

ALS often fits a strong component twice and misses a weak one, and then gains too little to go on.
In a sketch, the residual is small enough to be searched.
"""

import math
from dataclasses import replace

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
_LEAST_SWEEPS = 2 * Als.check_interval  # for the two fits of an exchange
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
    variance = fit.loss * sketch.squared_norm / math.prod(sketch.data_shape)
    of_noise = largest_of_noise(sketch.data_shape) * variance
    rounding = (_ROUNDINGS * sketch.noise) ** 2 * sketch.squared_norm
    residual, least = sketch.residual_core(*fit.as_start()), of_noise + rounding
    # No component is stronger than an unfolding's singular value, which is quicker to find.
    bound = torch.linalg.eigvalsh((rows := unfold(residual, 0)) @ rows.T)[-1]
    return sketch.shards.group.any(
        bool(bound > least) and _strongest_component(residual)[0] > least
    )


def _with_missed(sketch: SketchOperand, fit: State, settings: Settings) -> Start:
    weights, factors = fit.as_start()
    _, found = _strongest_component(sketch.residual_core(weights, factors))
    for mode, row in enumerate(sketch.expanded(found, range(len(found)))):
        new = positive_parts(row) if mode in settings.nonnegative else row
        factors[mode] = torch.cat([factors[mode], new])
    return Start(pad(weights, (0, 1)), factors)


def improved(sketch: SketchOperand, fit: State, settings: Settings, driver: Driver) -> State:
    """While exchanges lower the loss. Their sweeps count as the fit's own."""
    trace, rank = fit.traces[0], fit.weights.shape[1]

    def sweeps_left() -> int:
        return 0 if driver.interrupted else settings.max_iter - len(trace.gains)

    def fitted(start: Start, most: int) -> State:
        method = Als(sketch, replace(settings, max_iter=most), iter([start]), 1)
        return driver.aside(len(trace.gains), trace.rel_error).fit(method)[0]

    while rank > 1 and sweeps_left() >= _LEAST_SWEEPS and _has_missed(sketch, fit):
        if trace.is_stale:
            trace.anchor(fit.measure([sketch], [0], settings)[0])
        # The others first settle without the least useful, or the new one would take its place.
        (weights, factors), kept = fit.as_start(), fit.unique_squares().argsort()[1:]
        half = sweeps_left() // _LEAST_SWEEPS * _LEAST_SWEEPS // 2
        other = fitted(Start(weights[kept], [rows[kept] for rows in factors]), half)
        trace = trace.followed_by(other.traces[0], is_kept=False)
        if not sweeps_left():
            break
        other = fitted(_with_missed(sketch, other, settings), sweeps_left())
        gains = other.loss < trace.loss * (1 - _LEAST_GAIN * settings.tol)
        is_kept = not sketch.shards.group.any(not gains)
        fit, trace = other if is_kept else fit, trace.followed_by(other.traces[0], is_kept=is_kept)
        if not is_kept:
            break
    return replace(fit, traces=[trace])
