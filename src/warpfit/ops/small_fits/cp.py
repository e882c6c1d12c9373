"""CP sweeps of one model, in float64. They follow `als_update.by_rows`.

A model's factors lie side by side, `(rank, all sizes)`, and mode m has the columns from
`starts[m]` to `starts[m + 1]`.
"""

from typing import Any

import numpy as np

from warpfit.ops.als_update.models import VANISHED
from warpfit.ops.column_step.cpu import penalty_of, step_columns
from warpfit.ops.row_grams.config import FLOAT64_ROUNDING
from warpfit.ops.row_grams.cpu import slice_grams
from warpfit.ops.row_step.config import PASSES
from warpfit.ops.row_step.cpu import step_rows
from warpfit.ops.small_fits.products import FAST_MATH, multiply
from warpfit.runtime.cpu.jit import compiled, inner

_inner = inner(*FAST_MATH)


@_inner
def _khatri_rao(factors: Any, starts: Any, modes: Any) -> Any:
    """Of no mode at all, it is a column of ones."""
    length = 1
    for mode in modes:
        length *= starts[mode + 1] - starts[mode]
    out = np.empty((len(factors), length))
    for r in range(len(factors)):
        out[r, 0], done = 1, 1
        for mode in modes:
            row = factors[r, starts[mode] : starts[mode + 1]]
            for slow in range(done - 1, -1, -1):  # backwards, so that it can grow in place
                value, part = out[r, slow], out[r, slow * len(row) :]
                for i in range(len(row)):
                    part[i] = value * row[i]
            done *= len(row)
    return out


@_inner
def _contract(partial: Any, before: Any, after: Any) -> Any:
    """Each row of `partial`, as `(before, size, after)`, times its rows of the other two."""
    rank, depth = after.shape
    size = partial.shape[1] // before.shape[1] // depth
    out = np.empty((rank, size))
    for r in range(rank):
        for i in range(size):
            out[r, i] = 0
        for b in range(before.shape[1]):
            weight, block = before[r, b], partial[r, b * size * depth :]
            if depth == 1:
                for i in range(size):
                    out[r, i] += weight * after[r, 0] * block[i]
                continue
            for i in range(size):
                total, fibre = 0.0, block[i * depth :]
                for a in range(depth):
                    total += fibre[a] * after[r, a]
                out[r, i] += weight * total
    return out


@_inner
def shared_normal(grams: Any, modes: Any, out: Any) -> None:
    for r in range(len(out)):
        for s in range(len(out)):
            out[r, s] = 1
            for mode in modes:
                out[r, s] *= grams[mode, r, s]


@_inner
def _marked_normals(marks: Any, mode: int, factors: Any, starts: Any, grams: Any) -> Any:
    words, of_missing, others, extents = marks
    first_word, first_slice, slices, fibres, width, count = extents[mode]
    rank, modes = len(factors), others[mode]
    products, normals = np.empty((2, rank, rank)), np.empty((slices, rank, rank))
    shared_normal(grams, modes[:count], products[0])
    shared_normal(grams, modes[count:], products[1])
    slice_grams(
        words[first_word : first_word + slices * fibres * width].reshape(slices, fibres, width),
        of_missing[first_slice:],
        _khatri_rao(factors, starts, modes[: count - 1]),
        _khatri_rao(factors, starts, modes[count - 1 : count]),
        products,
        FLOAT64_ROUNDING,
        normals,
    )
    return normals


@_inner
def _sum_entries(sparse: Any, mode: int, factors: Any, starts: Any, normals: Any) -> Any:
    """The MTTKRP; and `normals`, or each row's own if absent cells are missing."""
    (places, values, stored), rank = sparse, len(factors)
    size = starts[mode + 1] - starts[mode]
    out, z = np.zeros((rank, size)), np.empty((1, rank))
    normals = np.zeros((size, rank, rank)) if stored else normals
    for entry in range(len(values)):
        i = places[entry, mode] - np.uint32(starts[mode])
        for r in range(rank):
            product = 1.0
            for other in range(places.shape[1]):
                product *= 1 if other == mode else factors[r, places[entry, other]]
            z[0, r] = product
            out[r, i] += values[entry] * product
        for r in range(rank if stored else 0):
            for s in range(rank):
                normals[i, r, s] += z[0, r] * z[0, s]
    return out, normals


@_inner
def scaled(factor: Any, weights: Any) -> Any:
    rows = np.empty(factor.shape)
    for r in range(len(rows)):
        for i in range(rows.shape[1]):
            rows[r, i] = factor[r, i] * weights[r]
    return rows


@_inner
def normalise(rows: Any, factor: Any, weights: Any) -> None:
    """A component at zero keeps its direction, so that the next update can bring it back."""
    for r in range(len(rows)):
        square = 0.0
        for i in range(rows.shape[1]):
            square += rows[r, i] * rows[r, i]
        weights[r] = np.sqrt(square) if square > VANISHED else 0
        for i in range(rows.shape[1] if weights[r] else 0):
            factor[r, i] = rows[r, i] / weights[r]


@_inner
def take_gram(factors: Any, starts: Any, mode: int, grams: Any) -> None:
    for r in range(len(factors)):
        for s in range(r + 1):
            total = 0.0
            for i in range(np.uint64(starts[mode]), np.uint64(starts[mode + 1])):
                total += factors[r, i] * factors[s, i]
            grams[mode, r, s] = grams[mode, s, r] = total


@_inner
def _penalty(rules: Any, factors: Any, starts: Any, r: int, without: int) -> float:
    """Of a component of weight 1, from all modes but one."""
    (kinds, strengths), total = rules, 0.0
    for mode in range(len(kinds)):
        if mode != without and strengths[mode]:
            column = factors[r, starts[mode] : starts[mode + 1]]
            total += penalty_of(column, kinds[mode], strengths[mode])
    return total


@compiled(*FAST_MATH)
def sweeps(
    dense: Any,
    sparse: Any,
    marks: Any,
    rules: Any,
    plan: Any,
    model: Any,
    controls: Any,
    ridge: float,
    log: Any,
) -> None:
    """One sweep for each row of `controls`: its relaxation and damping. `log` takes each one's
    gain and penalty. See solvers/als/compiled.py for the rest.

    The branch of an argument that is None is not compiled.
    """
    (starts, order, others, bounded, cut), (factors, weights) = plan, model
    rank, partial = len(factors), factors
    shared, grams = np.empty((1, rank, rank)), np.empty((len(order), rank, rank))
    for mode in order:
        take_gram(factors, starts, mode, grams)
    for sweep in range(len(controls)):
        for turn in range(len(bounded)):
            mode, normals = order[turn], shared
            factor = factors[:, starts[mode] : starts[mode + 1]]
            if marks is None:
                shared_normal(grams, others[mode], shared[0])
            else:
                normals = _marked_normals(marks, mode, factors, starts, grams)
            if sparse is not None:
                targets, normals = _sum_entries(sparse, mode, factors, starts, normals)
            if dense is not None:  # one pass over the cells serves each half of the modes
                first, stop = (0, cut) if turn < cut else (cut, len(order))
                if turn == first:
                    rest = _khatri_rao(factors, starts, order[:cut] if first else order[cut:])
                    partial = multiply(rest, dense[0] if first else dense[1])
                before = _khatri_rao(factors, starts, order[first:turn])
                after = _khatri_rao(factors, starts, order[turn + 1 : stop])
                targets = _contract(partial, before, after)

            rows = scaled(factor, weights)
            relaxation, damping = controls[sweep, 0], controls[sweep, 1]
            settings, kind = (bounded[turn], ridge, relaxation, damping), 0
            if rules is not None:
                kind = rules[0][mode]
                for r in range(rank):
                    own = _penalty(rules, factors, starts, r, mode) + (ridge if kind else 0)
                    for i in range(len(normals)):
                        normals[i, r, r] += own
                if kind:
                    rule = (kind, rules[1][mode], bounded[turn])
                    log[sweep, 0] += step_columns(normals, targets, rows, rule, relaxation)
            if not kind:
                log[sweep, 0] += step_rows(normals, targets, rows, settings, PASSES)
            normalise(rows, factor, weights)
            take_gram(factors, starts, mode, grams)
        for r in range(rank):
            log[sweep, 1] += ridge * weights[r] * weights[r]
            if rules is not None:
                log[sweep, 1] += _penalty(rules, factors, starts, r, -1) * weights[r] * weights[r]
