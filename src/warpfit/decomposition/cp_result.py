"""Turn the solver's best model into the user's: order, signs, units and warnings."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import like, times_power_of_two
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.operands.protocols import CountOperand, Operand
from warpfit.decomposition.congruence import recurrence
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.objective import Objective
from warpfit.runtime.warning import warn
from warpfit.solvers.als.runaway import growth, relative_weights
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.poisson.counts import Counts
from warpfit.solvers.subspace import signs, unit_rows

_MOST_GROWTH = 2  # of the root mean square, from the observed cells to all


def standard_form(
    operand: Operand, best: State, settings: Settings, given: Start | None
) -> tuple[Tensor, list[Tensor]]:
    """Weights and factors `(size, rank)`, on the host.

    A column's largest entry is positive, except in the first mode that is free to take the
    signs. Fixed factors come back as given, so components are then
    left in their order.
    """
    weights = times_power_of_two(best.weights[0].to("cpu", copy=True), operand.exponent)
    factors = [factor[0].cpu() * (weights > 0)[:, None] for factor in best.factors]
    free_modes = settings.modes
    signed = min(free_modes, key=lambda mode: (settings.updates[mode].keeps_signs, mode))
    for mode, factor in enumerate(factors):
        if given is not None and mode not in free_modes:
            factors[mode] = given.factors[mode].to(operand.dtype, copy=True)
            weights /= given.factors[mode].norm(dim=1)
        elif mode != signed and not settings.updates[mode].keeps_signs:
            flips = signs(factor)
            factors[mode], factors[signed] = factor * flips, factors[signed] * flips
    if len(free_modes) == len(factors):
        weights, order = weights.sort(descending=True, stable=True)
        factors = [factor[order] for factor in factors]
    weights = weights.to(operand.dtype)
    if not weights.isfinite().all():
        raise ValueError("the weights are too large for the dtype. Scale x down, or use float64")
    return weights, [factor.T.contiguous() for factor in factors]


def component_variance(operand: Operand, weights: Tensor, factors: list[Tensor]) -> np.ndarray:
    """As `CPModel` has it, for what `standard_form` gives."""
    units, lengths = zip(*(unit_rows(factor.T.double()) for factor in factors), strict=True)
    sizes = times_power_of_two(weights.double() * math.prod(lengths), -operand.exponent)
    shares = (sizes / math.sqrt(operand.squared_norm or 1)).square()
    if operand.missing:
        squares = [rows.square().to(operand.device, operand.dtype)[None] for rows in units]
        shares *= (next(operand.missing.mask_mttkrps(squares, [0])) * squares[0])[0].sum(1).cpu()
    return shares.numpy()


def as_model(
    source: CheckedInput,
    operand: CountOperand,
    fits: Sequence[State],
    settings: Settings,
    given: Start | None,
    objective: Objective,
) -> CPModel:
    """From the first of `fits`, which had these `settings`."""
    weights, factors = standard_form(operand, fits[0], settings, given)
    (trace,), x = fits[0].traces, source.original
    share, standard = operand.missing.observed_share if operand.missing else 1, objective.standard
    model = CPModel(
        weights=like(weights, x),
        factors=[like(factor, x) for factor in factors],
        rel_error=trace.rel_error,
        history=trace.history(),
        n_iter=fits[0].sweeps,
        converged=trace.converged,
        mode_names=source.names,
        labels=source.labels,
        coords=source.coords,
        nonnegative=tuple(settings.nonnegative),
        center=standard.center,
        scale=standard.scale,
        ridge=float(objective.ridge or settings.ridge / share),
        constraints=objective.constraints or None,
        recurrence=recurrence(factors, fits) if len(fits) > 1 else None,
        component_variance=component_variance(operand, weights, factors),
    )
    return _of_counts(model, Counts(operand), fits[0]) if objective.poisson else model


def _of_counts(model: CPModel, counts: Counts, best: State) -> CPModel:
    """The fit's trace is of another loss than the squared error."""
    operand, rows = counts.operand, [factor[0] for factor in best.factors]
    residual = operand.squared_residual(best.weights[0], rows)
    deviances = 2 * counts.total * model.history**2
    deviances = np.append(deviances[:-1], counts.deviance(best.weights, best.factors))
    history = np.ldexp(np.maximum.accumulate(deviances[::-1])[::-1], operand.exponent)
    error = math.sqrt(residual / (operand.squared_norm or 1))
    return replace(
        model, loss="poisson", deviance=float(history[-1]), history=history, rel_error=error
    )


def is_degenerate(operand: Operand, fit: State) -> bool:
    """Whether some components are large, and cancel each other."""
    if operand.squared_norm == 0 or sum(size > 1 for size in operand.shape) < 3:
        return False
    shares = relative_weights(operand, fit)
    large = torch.minimum(shares[:, None], shares) > 0.1
    return bool((large & (fit.cosines() < -0.85)).any() or shares.square().sum() > 20)


def warn_if_cancelling(operand: Operand, best: State, kind: str) -> None:
    if is_degenerate(operand, best):
        bound = " or nonnegative" * (kind == "CP")  # PARAFAC2's profiles can cancel under any bound
        warn(
            f"the {kind} model is degenerate: some components are large and cancel each other, so "
            f"do not interpret them one by one. Set ridge (1e-3 is a good start){bound}, or lower "
            "the rank"
        )


def warn_if_degenerate(operand: Operand, best: State, objective: Objective) -> None:
    """Warn of components that grow in missing cells, or while they cancel each other."""
    if operand.squared_norm and operand.missing and (grown := growth(operand, best)) > _MOST_GROWTH:
        ridge = "" if objective.poisson else " set ridge,"
        warn(
            f"the CP model is over {grown:.2g} times as large in the missing cells as the data, "
            f"so do not trust its values there. Use several starts (n_init=8),{ridge} or lower "
            "the rank"
        )
    elif not objective.poisson:
        warn_if_cancelling(operand, best, "CP")
