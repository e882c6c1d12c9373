"""PARAFAC2 sweeps of one model, in float64. They follow solvers/parafac2.

The factors a, b and c lie side by side, as in cp.py. The slices' rows lie end to end, and slice k
has those from `firsts[k]` to `firsts[k + 1]`.
"""

from typing import Any

import numpy as np

from warpfit.ops.ragged.config import JITTER, LEAST_LOADING, NO_WEIGHT
from warpfit.ops.row_step.config import PASSES, TINY
from warpfit.ops.row_step.cpu import step_rows
from warpfit.ops.small_fits.cp import normalise, scaled, shared_normal, take_gram
from warpfit.ops.small_fits.products import FAST_MATH, multiply
from warpfit.runtime.cpu.jit import compiled, inner

_inner = inner(*FAST_MATH)
_MOST_TURNS, _ORTHOGONAL = 40, 1e-30  # the square of a cosine


@_inner
def _dot(left: Any, right: Any) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@_inner
def _take_root(z: Any, first: int, stop: int, gram: Any, root: Any) -> None:
    """The Gram matrix of those rows, and its lower Cholesky factor."""
    for r in range(len(root)):
        for s in range(r + 1):
            gram[r, s] = gram[s, r] = entry = _dot(z[r, first:stop], z[s, first:stop])
            least = JITTER * entry + TINY if s == r else 0
            entry += least - _dot(root[r, :s], root[s, :s])
            root[r, s] = np.sqrt(max(entry, least)) if s == r else entry / root[s, s]


@_inner
def _orthogonalise(pairs: Any) -> None:
    """One-sided Jacobi. A row has a column of G V, and then that column of V."""
    rank = len(pairs)
    for _ in range(_MOST_TURNS):
        is_done = True
        for r in range(rank):
            for s in range(r):
                one, other = pairs[r, :rank], pairs[s, :rank]
                own, theirs, both = _dot(one, one), _dot(other, other), _dot(one, other)
                if both * both <= _ORTHOGONAL * rank * own * theirs + TINY:
                    continue
                is_done, gap = False, (theirs - own) / 2
                tangent = both / (gap + np.copysign(np.sqrt(gap * gap + both * both), gap))
                cosine = 1 / np.sqrt(1 + tangent * tangent)
                for i in range(2 * rank):
                    upper, lower = pairs[r, i] * cosine, pairs[s, i] * cosine
                    pairs[r, i], pairs[s, i] = upper - tangent * lower, lower + tangent * upper
        if is_done:
            return


@_inner
def _project(z: Any, firsts: Any, model: Any, turned: Any, bases: Any, crossed: Any) -> None:
    """Each slice's L⁻ᵀ O and Z_kᵀ P_k. `turned` keeps its last V, as a start for the next."""
    (factors, weights), rank, slices = model, len(z), len(firsts) - 1
    work, shares = np.zeros((3, rank, rank)), np.empty(rank)
    gram, root, matrix = work[0], work[1], work[2]
    for k in range(slices):
        _take_root(z, firsts[k], firsts[k + 1], gram, root)
        largest, size, pairs = TINY, 0.0, turned[k]
        for r in range(rank):
            shares[r] = factors[r, k] * (weights[r] + NO_WEIGHT)
            largest, size = max(largest, abs(shares[r])), max(size, root[r, r])
        for r in range(rank):  # Lᵀ diag(a_k) Bᵀ V, by way of diag(a_k) Bᵀ V
            for s in range(rank):
                along = _dot(factors[s, slices : slices + rank], pairs[r, rank:])
                matrix[r, s] = (shares[s] / largest + LEAST_LOADING) * along / size
            for i in range(rank):
                pairs[r, i] = 0
                for s in range(i, rank):
                    pairs[r, i] += root[s, i] * matrix[r, s]
        _orthogonalise(pairs)
        for r in range(rank):
            shares[r] = 1 / np.sqrt(_dot(pairs[r, :rank], pairs[r, :rank]) + TINY)
        for j in range(rank):  # column j of O lies in row j of `matrix`
            for i in range(rank):
                matrix[j, i] = 0
                for r in range(rank):
                    matrix[j, i] += pairs[r, i] * shares[r] * pairs[r, rank + j]
            for i in range(rank - 1, -1, -1):
                for s in range(i + 1, rank):
                    matrix[j, i] -= root[s, i] * matrix[j, s]
                bases[k, i, j] = matrix[j, i] = matrix[j, i] / root[i, i]
            for i in range(rank):
                crossed[k, i, j] = _dot(gram[i], matrix[j])


@_inner
def _products(crossed: Any, factors: Any, mode: int) -> Any:
    """The MTTKRP of a or of b."""
    slices, rank, _ = crossed.shape
    out = np.zeros((rank, rank if mode else slices))
    for k in range(slices):
        for r in range(rank):
            for j in range(rank):
                out[r, j if mode else k] += crossed[k, r, j] * factors[r, k if mode else slices + j]
    return out


@_inner
def _profiles(z: Any, firsts: Any, bases: Any, factors: Any) -> Any:
    """U."""
    (slices, rank, _), out = bases.shape, np.zeros(z.shape)
    for k in range(slices):
        for r in range(rank):
            own = out[r, firsts[k] : firsts[k + 1]]
            for s in range(rank):
                weight = factors[r, k] * _dot(bases[k, s], factors[r, slices : slices + rank])
                scores = z[s, firsts[k] : firsts[k + 1]]
                for i in range(len(own)):
                    own[i] += weight * scores[i]
    return out


@compiled(*FAST_MATH)
def sweeps(dense: Any, plan: Any, model: Any, controls: Any, ridge: float, log: Any) -> None:
    """As CP's. `dense` is the matrix and its transpose."""
    (starts, firsts, others, bounded), (factors, weights) = plan, model
    rank, slices = len(factors), len(firsts) - 1
    normal, grams = np.empty((1, rank, rank)), np.empty((3, rank, rank))
    bases, crossed = np.empty((slices, rank, rank)), np.empty((slices, rank, rank))
    turned = np.zeros((slices, rank, 2 * rank))
    for k in range(slices):
        for r in range(rank):
            turned[k, r, rank + r] = 1
    for mode in range(3):
        take_gram(factors, starts, mode, grams)
    ones = np.empty(rank)
    for r in range(rank):
        ones[r] = 1
    z = profiles = np.empty((rank, 0))
    for sweep in range(-1, len(controls)):  # the first round only projects
        for mode in range(3 if sweep >= 0 else 0):
            if mode == 2:
                profiles = _profiles(z, firsts, bases, factors)
            targets = (
                multiply(profiles, dense[0]) if mode == 2 else _products(crossed, factors, mode)
            )
            factor = factors[:, starts[mode] : starts[mode + 1]]
            shared_normal(grams, others[mode], normal[0])
            rows, settings = (
                scaled(factor, weights),
                (bounded[mode], ridge, controls[sweep, 0], controls[sweep, 1]),
            )
            log[sweep, 0] += step_rows(normal, targets, rows, settings, PASSES)
            normalise(rows, factor, weights)
            take_gram(factors, starts, mode, grams)
        z = multiply(scaled(factors[:, starts[2] : starts[3]], ones), dense[1])
        _project(z, firsts, model, turned, bases, crossed)
        targets = _products(crossed, factors, 0)
        for r in range(rank if sweep >= 0 else 0):
            rise = _dot(targets[r], factors[r, :slices]) - _dot(profiles[r], z[r])
            log[sweep, 0] += 2 * weights[r] * rise
            log[sweep, 1] += ridge * weights[r] * weights[r]
