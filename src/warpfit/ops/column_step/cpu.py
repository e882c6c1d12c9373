"""`column_step` as loops. They follow column_step.cu, with sequential fits of a column."""

from typing import Any

import numpy as np
from torch import Tensor

from warpfit.ops.als_update.models import Models
from warpfit.ops.als_update.reference import normal_matrices, take_rows
from warpfit.ops.column_step.rule import LEAST_CURVATURE, SMOOTH, SPARSE, Rule
from warpfit.ops.row_step.config import TINY
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.threads import for_each, threads_for


@inner()
def penalty_of(column: Any, kind: int, strength: float) -> float:
    total = 0.0
    for i in range(len(column)):
        rise = column[i] - column[max(i - 1, 0)]
        total += abs(column[i]) if kind == SPARSE else rise * rise
    return strength * (total * total / len(column) if kind == SPARSE else total)


@inner()
def _pool(weights: Any, moments: Any, bounded: bool, gains: Any, levels: Any) -> None:
    """For each prefix of the rows, what its isotonic fit gains, and that fit's last level."""
    pools, depth = np.empty((len(weights) + 1, 3)), 0  # their weights, moments and running gains
    pools[0, 2] = gains[0] = 0
    for i in range(len(weights)):
        weight, moment = weights[i], moments[i]
        while depth and pools[depth, 1] * weight >= moment * pools[depth, 0]:
            weight, moment, depth = weight + pools[depth, 0], moment + pools[depth, 1], depth - 1
        levels[i] = 0 if bounded and moment < 0 else moment / weight
        gains[i + 1] = pools[depth, 2] + levels[i] * moment
        depth += 1
        pools[depth, 0], pools[depth, 1], pools[depth, 2] = weight, moment, gains[i + 1]


@inner()
def _fall(values: Any, rising: int) -> None:
    """Each becomes the least from it to the peak, which is after the first `rising`."""
    for i in range(rising - 2, -1, -1):
        values[i] = min(values[i], values[i + 1])
    for i in range(rising + 1, len(values)):
        values[i] = min(values[i], values[i - 1])


@inner()
def _fit_unimodal(weights: Any, moments: Any, bounded: bool, out: Any) -> int:
    """Returns how many rows rise."""
    size, rising = len(out), 0
    gains, levels = np.empty((2, size + 1)), np.empty((2, size))
    for side in range(2):
        way = 1 - 2 * side
        _pool(weights[::way], moments[::way], bounded, gains[side], levels[side])
    for i in range(size + 1):
        if gains[0, i] + gains[1, size - i] > gains[0, rising] + gains[1, size - rising]:
            rising = i
    for i in range(size):
        out[i] = levels[0, i] if i < rising else levels[1, size - 1 - i]
    _fall(out, rising)
    return rising


@inner()
def _rest(weights: Any, moments: Any, strength: float, values: Any, i: int) -> float:
    """Of a row's equation in a smooth fit, for values that are clipped at zero."""
    own, last = max(values[i], 0), len(values) - 1
    beside = max(values[max(i - 1, 0)], 0) + max(values[min(i + 1, last)], 0)
    return moments[i] - weights[i] * own + strength * (beside - 2 * own)


@inner()
def _fit_smooth(
    weights: Any, moments: Any, guess: Any, strength: float, bounded: bool, out: Any
) -> None:
    """Thomas's algorithm, with the rows that smooth.cuh would hold at zero."""
    size, is_first = len(out), True
    held, ratios = np.empty(size, np.bool_), np.empty(size)
    for i in range(size):
        held[i] = bounded and guess[i] == 0 and _rest(weights, moments, strength, guess, i) <= 0
    while True:
        ratio = value = excess = 0.0
        for i in range(size):
            diagonal = weights[i] + strength * ((i > 0) + (i + 1 < size) - ratio)
            inverse = 0 if held[i] else 1 / diagonal
            ratios[i] = ratio = strength * inverse
            out[i] = value = (moments[i] + strength * value) * inverse
        for i in range(size - 2, -1, -1):
            out[i] += ratios[i] * out[i + 1]
        is_settled = True
        for i in range(size if bounded else 0):
            rest, value = _rest(weights, moments, strength, out, i), max(out[i], 0)
            excess += (value - guess[i]) * (rest + _rest(weights, moments, strength, guess, i))
            excess -= rest * rest / (1 + np.sqrt(strength)) if value > 0 or rest > 0 else 0
            stays = rest <= 0 if held[i] else is_first and out[i] < 0
            is_settled, held[i] = is_settled and stays == held[i], stays
        if is_settled or excess > 0:
            break
        is_first = False
    for i in range(size if bounded else 0):
        out[i] = max(out[i], 0)


@inner("contract", "reassoc")
def _take_gradient(normals: Any, rows: Any, r: int, gradient: Any) -> None:
    rank, size = rows.shape
    for s in range(rank if len(normals) == 1 else 0):
        entry = normals[0, r, s]
        for i in range(size):
            gradient[i] -= entry * rows[s, i]
    for i in range(size if len(normals) > 1 else 0):
        for s in range(rank):
            gradient[i] -= normals[i, r, s] * rows[s, i]


@inner()
def _shrink(
    column: Any, gradient: Any, curvature: Any, rule: Any, relaxation: float, out: Any
) -> None:
    (_, strength, bounded), size, total = rule, len(column), 0.0
    for value in column:
        total += abs(value)
    unit = strength / size
    for i in range(size):
        share = abs(column[i]) / total if total > 0 else 1 / size
        reach = relaxation / (curvature[i] + 2 * unit / (share + 1 / size))
        wanted, threshold = column[i] + gradient[i] * reach, unit * total * reach
        out[i] = max(wanted - threshold, 0) + (0 if bounded else min(wanted + threshold, 0))


@inner()
def _gain(column: Any, moved: Any, gradient: Any, curvature: Any) -> float:
    total = 0.0
    for i in range(len(column)):
        step = moved[i] - column[i]
        total += step * (2 * gradient[i] - curvature[i] * step)
    return total


@compiled()
def step_columns(normals: Any, targets: Any, rows: Any, rule: Any, relaxation: float) -> float:
    """Move `rows (rank, size)` in place, and return the gain. `normals` have their ridges."""
    (kind, strength, bounded), size, total = rule, rows.shape[1], 0.0
    work = np.empty((6, size))
    gradient, curvature, weights, moments, stretched = work[0], work[1], work[2], work[3], work[4]
    for r in range(len(rows)):
        column, moved, mean = rows[r], work[5], 0.0
        for i in range(size):
            gradient[i], curvature[i] = targets[r, i], abs(normals[min(i, len(normals) - 1), r, r])
            mean += curvature[i] / size
        _take_gradient(normals, rows, r, gradient)
        scale, least = 1 / (mean + TINY), LEAST_CURVATURE * mean + TINY
        for i in range(size):
            weights[i] = (curvature[i] + least) * scale / (relaxation if kind == SMOOTH else 1)
            moments[i] = weights[i] * column[i] + gradient[i] * scale
        if kind == SPARSE:
            _shrink(column, gradient, curvature, rule, relaxation, moved)
        elif kind == SMOOTH:
            _fit_smooth(weights, moments, column, min(strength * scale, 1e12), bounded, moved)
        else:
            rising = _fit_unimodal(weights, moments, bounded, moved)
            for i in range(size):
                value = column[i] + relaxation * (moved[i] - column[i])
                stretched[i] = max(value, 0) if bounded else value
            _fall(stretched, rising)
            wanted = relaxation * (2 - relaxation) * _gain(column, moved, gradient, curvature)
            if 2 * _gain(column, stretched, gradient, curvature) >= wanted:
                moved = stretched
        total += _gain(column, moved, gradient, curvature)
        total += penalty_of(column, kind, strength) - penalty_of(moved, kind, strength)
        for i in range(size):
            column[i] = moved[i]
    return total


def column_step(
    models: Models, mode: int, product: Tensor, gain: Tensor, row_grams: Tensor | None, rule: Rule
) -> None:
    rows = models.factors[mode] * models.weights[..., None]
    normals, targets = normal_matrices(models, mode, row_grams).numpy(), product.double().numpy()
    gains, relaxations = gain.numpy(), models.controls[:, 0].tolist()

    def work(m: int) -> None:
        gains[m] = step_columns(normals[m], targets[m], rows[m].numpy(), (*rule,), relaxations[m])

    for_each(work, range(len(rows)), threads_for(rows.numel() * (rows.shape[1] + 100)))
    take_rows(models, mode, rows.mT)
    if models.penalties is not None:
        models.penalties[mode] = rule.penalties(models.factors[mode])
