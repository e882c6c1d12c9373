"""Models that grow in the missing cells, where no data holds them, and the ridge that does."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from warpfit.data.operands.protocols import CPOperand, Operand
from warpfit.solvers.als.easing import eased
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible, random_start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import bytes_needed
from warpfit.solvers.als.warm_up import under_ridge

_NOISE_RIDGE = 4
_SUSPECT = 1.1  # a growth. A least-squares model is no larger than the data that it fits
_LOOSE = 1.3  # a model that a ridge at its own noise shrinks by more was not held by the data
_STARTS = 4
_FALL = 3  # of the ridge from one stage to the next
_MOST_STAGES = 20


def relative_weights(operand: Operand, state: State) -> Tensor:
    """Each component's root mean square over all cells, over that of the observed data."""
    observed = operand.missing.observed_share if operand.missing else 1
    return state.weights[0].cpu() * math.sqrt(observed / (operand.squared_norm or 1))


def growth(operand: Operand, state: State) -> float:
    """The root mean square of one model over all cells, over that of the observed data."""
    shares = relative_weights(operand, state)
    return abs(float(shares @ state.cosines() @ shares)) ** 0.5


def noise_ridge(shape: tuple[int, ...], rank: int, rel_error: float) -> float:
    """A few times the variance of the noise over that of a loading in the longest mode.

    It leaves well-determined loadings alone, and stops the rest from growing in missing cells.
    """
    return _NOISE_RIDGE * rank * rel_error**2 * max(shape) / math.prod(shape)


def has_run_away(operand: CPOperand, best: State, settings: Settings) -> bool:
    """A large model has not if the data holds it: the missing cells may be the large ones."""
    if operand.missing is None or (grown := growth(operand, best)) <= _SUSPECT:
        return False
    gentle = noise_ridge(operand.shape, best.weights.shape[1], best.traces[0].rel_error)
    (shrunk,) = under_ridge(operand, [best.as_start()], settings, gentle)
    return grown > _LOOSE * growth(operand, shrunk)


def any_run_away(operand: CPOperand, fits: Sequence[State], settings: Settings) -> bool:
    """Of several starts, with the best first."""
    if operand.missing is None:
        return False
    least = max(_LOOSE * growth(operand, fits[0]), _SUSPECT)
    return any(growth(operand, fit) > least for fit in fits[1:]) or has_run_away(
        operand, fits[0], settings
    )


def ridge_start(operand: CPOperand, best: State, settings: Settings) -> tuple[Start, float] | None:
    """If `best` has run away, a start and a ridge for a fit that does not.

    Some starts sweep under a falling ridge until it meets the `noise_ridge`.
    """
    if operand.missing is None or not has_run_away(operand, best, settings):
        return None
    rank, rng = best.weights.shape[1], np.random.default_rng(0)
    stage, ridge = eased(operand, settings), operand.missing.observed_share
    count = operand.budget.most_at_once(_STARTS, lambda n: bytes_needed(operand, rank, n, stage))
    drawn = (random_start(operand.shape, rank, rng) for _ in range(count))
    starts = [admissible(operand, start, stage) for start in drawn]
    for _ in range(_MOST_STAGES):
        ends = under_ridge(operand, starts, stage, ridge)
        leader = min(ends, key=lambda state: state.loss)
        wanted = noise_ridge(operand.shape, rank, leader.traces[0].rel_error)
        if 1.5 * wanted > ridge:
            break
        starts, ridge = [state.as_start() for state in ends], max(ridge / _FALL, wanted)
    start = leader.as_start()
    return admissible(operand, start, settings) if settings.is_constrained else start, ridge
