"""A safer start where few cells are observed."""

import math
from dataclasses import replace

from warpfit.data.operand import Operand
from warpfit.solvers.als.fit import fit
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State

_AMPLE_CELLS = 50  # observed for each loading
_RIDGES = (1, 0.3, 0.1, 0.03, 0.01, 0.003)
_SWEEPS = 12


def warmed_up(operand: Operand, start: Start, settings: Settings) -> Start:
    """After sweeps under a falling ridge.

    Without it, a component can move into the missing cells and grow there without bound.
    """
    missing, loadings = operand.missing, len(start.weights) * sum(operand.shape)
    if (
        missing is None
        or missing.observed_share * math.prod(operand.shape) > _AMPLE_CELLS * loadings
    ):
        return start
    for ridge in (missing.observed_share * share for share in _RIDGES):
        if ridge > settings.ridge:
            stage = replace(settings, max_iter=_SWEEPS, tol=0, ridge=ridge, watched=False)
            (state,) = fit(operand, State.begin(operand, [start], ridge), stage, lambda _: False)
            start = Start(
                state.weights[0].cpu(), [rows[0].cpu().double() for rows in state.factors]
            )
    return start
