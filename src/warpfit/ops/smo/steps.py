"""A step of SMO on a CPU. The variables are the columns of a `state`, padded to whole vectors."""

from typing import Any

import numpy as np

from warpfit.ops.smo.duals import FLAT
from warpfit.runtime.cpu.jit import inner
from warpfit.runtime.cpu.lanes import WIDTH, if_greater, larger, load, store, zeros

# The rows of a state. The last is for a choice among lanes.
BETA, GRADIENT, LOW, HIGH, DIAGONAL, NUMBER, SPARE = range(7)


@inner()
def new_state(size: int) -> Any:
    return np.zeros((SPARE + 1, size + -size % (2 * WIDTH)))


@inner()
def take_up(state: Any, k: int, duals: Any, problem: int, variable: int, diagonal: float) -> None:
    for part in range(4):
        state[BETA + part, k] = duals[part][problem, variable]
    state[DIAGONAL, k], state[NUMBER, k] = diagonal, k


@inner()
def _best(state: Any, values: Any, numbers: Any) -> tuple[float, int]:
    store(state, (SPARE, 0), values)
    store(state, (SPARE, WIDTH), numbers)
    lane = 0
    for other in range(1, WIDTH):
        lane = other if state[SPARE, other] > state[SPARE, lane] else lane
    return state[SPARE, lane], int(state[SPARE, WIDTH + lane])


@inner()
def update(state: Any, rising_row: Any, falling_row: Any, move: float) -> tuple[float, int, float]:
    """The gradients after a step. Returns the highest that may rise, which it is, and the gap."""
    chosen = zeros(state)
    top = bottom = chosen - np.inf
    for k in range(0, state.shape[1], WIDTH):
        gradient, beta = load(state, (GRADIENT, k)), load(state, (BETA, k))
        if move:
            gradient -= move * (load(rising_row, (k,)) - load(falling_row, (k,)))
            store(state, (GRADIENT, k), gradient)
        rising = if_greater(load(state, (HIGH, k)), beta, gradient, -np.inf)
        chosen = if_greater(rising, top, load(state, (NUMBER, k)), chosen)
        top = larger(rising, top)
        bottom = larger(if_greater(beta, load(state, (LOW, k)), 0 - gradient, -np.inf), bottom)
    highest, i = _best(state, top, chosen)
    return highest, i, highest + _best(state, bottom, chosen)[0]


@inner()
def partner(state: Any, row: Any, i: int, top: float) -> int:
    """The variable that gains most by falling as i, which has that `row`, rises."""
    chosen = zeros(state)
    best = chosen - 1
    for k in range(0, state.shape[1], WIDTH):
        curvature = state[DIAGONAL, i] + load(state, (DIAGONAL, k)) - 2 * load(row, (k,))
        slope = top - load(state, (GRADIENT, k))
        gain = if_greater(slope, 0, slope * slope / if_greater(curvature, 0, curvature, FLAT), -1)
        gain = if_greater(load(state, (BETA, k)), load(state, (LOW, k)), gain, -1)
        chosen, best = if_greater(gain, best, load(state, (NUMBER, k)), chosen), larger(gain, best)
    return _best(state, best, chosen)[1]


@inner()
def step(state: Any, i: int, j: int, rising_row: Any, falling_row: Any) -> tuple[float, int, float]:
    """Raise i and lower j as far as pays, and `update`."""
    beta, low, high = state[BETA], state[LOW], state[HIGH]
    curvature = state[DIAGONAL, i] + state[DIAGONAL, j] - 2 * rising_row[j]
    slope, rise, fall = state[GRADIENT, i] - state[GRADIENT, j], high[i] - beta[i], beta[j] - low[j]
    move = min(slope / (curvature if curvature > 0 else FLAT), rise, fall)
    beta[i] = high[i] if move == rise else beta[i] + move
    beta[j] = low[j] if move == fall else beta[j] - move
    return update(state, rising_row, falling_row, move)
