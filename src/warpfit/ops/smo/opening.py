"""SMO's first steps on a CPU, over whole problems, with each row computed when it is needed.

That finishes problems that have few support vectors, before anything is set up for the others.
"""

from typing import Any

import numpy as np

from warpfit.ops.distances.cpu import apply_formula, arrays_of, formula_of
from warpfit.ops.distances.points import Function, Points
from warpfit.ops.smo.duals import STEPS_EACH, Duals
from warpfit.ops.smo.steps import (
    BETA,
    DIAGONAL,
    GRADIENT,
    new_state,
    partner,
    step,
    take_up,
    update,
)
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.lanes import WIDTH, load, store


@inner("contract", "reassoc")
def _slot_for(i: int, kernel: Any, rows: Any, slots: Any) -> int:
    """Of variable i's row, or −1 if there is no room. The last of `slots` counts those taken."""
    if slots[i] < 0 and slots[-1] < len(rows):
        (x, members, norms, gammas, formula), row = kernel, rows[slots[-1]]
        slots[i], slots[-1], own = slots[-1], slots[-1] + 1, x[members[i]]
        for k, member in enumerate(members):
            total, other = 0.0, x[member]
            for feature in range(len(own)):
                total += np.float64(own[feature]) * other[feature]
            row[k] = total
        for k in range(len(members), len(row)):
            row[k] = 0
        for k in range(0, len(row), WIDTH):
            theirs = load(norms, (k,)), load(gammas, (k,))
            store(row, (k,), apply_formula(load(row, (k,)), norms[i], *theirs, formula))
    return slots[i]


@compiled()
def _open(duals: Any, points: Any, formula: Any, tol: float, most: int, most_rows: int) -> bool:
    (members, beta, gradient, low, high, steps), (x, all_norms, all_gammas) = duals, points
    length, are_solved = beta.shape[1], True
    state, slots = new_state(length), np.empty(length + 1, np.int64)
    rows = np.empty((most_rows, state.shape[1]))
    norms, gammas = np.zeros(state.shape[1]), np.zeros(state.shape[1])
    for p in range(len(steps)):
        for k, member in enumerate(members[p]):
            take_up(state, k, (beta, gradient, low, high), p, k, 0.0)
            norms[k], gammas[k], slots[k] = all_norms[member], all_gammas[member], -1
        for k in range(0, len(norms), WIDTH):
            own = load(norms, (k,))
            store(state, (DIAGONAL, k), apply_formula(own, own, own, load(gammas, (k,)), formula))
        slots[-1], kernel = 0, (x, members[p], norms, gammas, formula)
        top, i, gap = update(state, rows[0], rows[0], 0.0)
        while gap >= tol and steps[p] < most and _slot_for(i, kernel, rows, slots) >= 0:
            j = partner(state, rows[slots[i]], i, top)
            if _slot_for(j, kernel, rows, slots) < 0:
                break
            top, i, gap = step(state, i, j, rows[slots[i]], rows[slots[j]])
            steps[p] += 1
        for k in range(length):
            beta[p, k], gradient[p, k] = state[BETA, k], state[GRADIENT, k]
        are_solved &= gap < tol
    return are_solved


def first_steps(
    duals: Duals, x: Points, function: Function, tol: float, most_steps: int, rows: int
) -> bool:
    """With so many `rows` for each problem. Whether that has solved them all."""
    arrays, formula = tuple(part.numpy() for part in duals), formula_of(function, x.norms.dtype)
    return _open(
        arrays, arrays_of(x, function), formula, tol, min(most_steps, STEPS_EACH * rows), rows
    )
