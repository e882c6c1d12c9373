"""Safer starts where cells are missing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from warpfit.data.operands.protocols import MttkrpOperand
from warpfit.solvers.als.easing import eased
from warpfit.solvers.als.fit import Als
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible
from warpfit.solvers.als.state import State
from warpfit.solvers.driver import Driver

_AMPLE_CELLS = 50  # observed for each loading
_RIDGES = (1, 0.3, 0.1, 0.03, 0.01, 0.003)
_SWEEPS = 12
_BOUNDED_SWEEPS, _BOUNDED_TOL = 30, 1e-4


def _ends(operand: MttkrpOperand, starts: Sequence[Start], stage: Settings) -> list[State]:
    method = Als(operand, replace(stage, has_callback=False), iter(starts), len(starts))
    return [*Driver().each(method)]


def under_ridge(
    operand: MttkrpOperand, starts: Sequence[Start], settings: Settings, ridge: float
) -> list[State]:
    """Each start after a few sweeps."""
    return _ends(operand, starts, replace(settings, max_iter=_SWEEPS, tol=0, ridge=ridge))


def warmed_up(operand: MttkrpOperand, start: Start, settings: Settings) -> Start:
    """After sweeps under a falling ridge if few cells are observed, and under a bound.

    Without the ridge, a component can move into the missing cells and grow there.
    """
    if (missing := operand.missing) is None:
        return start
    stage = eased(operand, settings)
    start = admissible(operand, start, stage)
    loadings = len(start.weights) * sum(operand.shape)
    if missing.observed_share * math.prod(operand.shape) <= _AMPLE_CELLS * loadings:
        for ridge in (missing.observed_share * share for share in _RIDGES):
            if ridge > settings.ridge:
                start = under_ridge(operand, [start], stage, ridge)[0].as_start()
    elif stage.nonnegative != settings.nonnegative:
        stage = replace(stage, max_iter=_BOUNDED_SWEEPS, tol=_BOUNDED_TOL)
        start = _ends(operand, [start], stage)[0].as_start()
    return admissible(operand, start, settings) if settings.is_constrained else start
