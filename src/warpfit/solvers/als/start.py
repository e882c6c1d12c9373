"""Starting points, made on the host so that every device gets the same."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from warpfit.data.inputs.arrays import times_power_of_two
from warpfit.data.operands.protocols import CPOperand, Operand
from warpfit.solvers.als.easing import falling_from_peaks
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.subspace import leading_subspace, positive_parts, scramble, signs, unit_rows

# Singular vectors of structured data can be exactly orthogonal to it, which ALS never leaves.
_JITTER = 1e-4


class Start(NamedTuple):
    weights: Tensor  # (rank,), float64 like the factors; zero unless the user gave them
    factors: list[Tensor]  # (rank, size), rows of length 1

    def with_fixed_modes_of(self, other: "Start", free: Sequence[int]) -> "Start":
        factors = [f if m in free else other.factors[m] for m, f in enumerate(self.factors)]
        return Start(self.weights, factors)


def _directions(rows: int, size: int, rng: np.random.Generator) -> Tensor:
    return normalize(torch.from_numpy(rng.standard_normal((rows, size))))


def random_start(shape: Sequence[int], rank: int, rng: np.random.Generator) -> Start:
    factors = [_directions(rank, size, rng) for size in shape]
    return Start(factors[0].new_zeros(rank), factors)


def given_start(operand: Operand, model: Start, rng: np.random.Generator) -> Start:
    """From the user's model, with rows of any length. A zero row gets a random direction."""
    weights, factors = model.weights.clone(), []
    for factor in model.factors:
        lengths = factor.norm(dim=1, keepdim=True)
        spare = _directions(len(factor), factor.shape[1], rng)
        factors.append(torch.where(lengths > 0, factor / lengths, spare))
        weights *= lengths[:, 0]
    return Start(times_power_of_two(weights, -operand.exponent), factors)


def admissible(operand: Operand, start: Start, settings: Settings) -> Start:
    """Within the bounds, and with zero loadings for slices that have no observed cell.

    A start that breaks a constraint loses its weights.
    """
    weights, factors = start.weights, [*start.factors]
    for mode in settings.modes:
        update, rows = settings.updates[mode], factors[mode]
        breaks = update.nonnegative and bool((rows < 0).any())
        breaks |= mode in settings.unimodal and not rows.equal(falling_from_peaks(rows))
        if breaks or (update.keeps_signs and (weights < 0).any()):
            factors[mode], weights = positive_parts(rows), torch.zeros_like(weights)
        if operand.missing and mode not in settings.interpolated:
            factors[mode], lengths = unit_rows(factors[mode] * operand.missing.seen[mode].cpu())
            weights = weights * lengths
    return Start(weights, factors)


def svd_start(
    operand: CPOperand, rank: int, modes: Sequence[int], rng: np.random.Generator
) -> Start:
    """Leading singular vectors, padded with random rows."""
    bases = {mode: leading_subspace(operand, mode, rank) for mode in modes[1:]}
    if len(bases) > 1 and min(map(len, bases.values())) > 0:
        _pair_up(operand, bases, modes[0])
    factors = []
    for mode, size in enumerate(operand.shape):
        rows = scramble(rank, size, mode)  # the mode that is solved first needs no more
        if (basis := bases.get(mode)) is not None:
            jittered = normalize(basis + _JITTER * rows[: len(basis)])
            padding = _directions(rank - len(basis), size, rng)
            if len(basis) < size:  # or it would compete for a dominant component, such as a mean
                padding = normalize(padding - padding @ basis.T @ basis + _JITTER * padding)
            rows = torch.cat([jittered, padding])
        factors.append(rows)
    return Start(factors[0].new_zeros(rank), factors)


def _pair_up(operand: CPOperand, bases: dict[int, Tensor], unsolved: int) -> None:
    """Turn the two largest bases within their spans, so that their r-th rows belong together.

    Where singular values are close, each mode's vectors are an arbitrary mix of the components,
    and ALS then often fits one component twice and misses another. The SVD of one weighted
    slice of the data turns both modes the same way.
    """
    *others, left, right = sorted(bases, key=lambda mode: len(bases[mode]))

    def project(rows: dict[int, Tensor]) -> Tensor:
        placed = {mode: matrix.to(operand.device, operand.dtype) for mode, matrix in rows.items()}
        return operand.ttm_chain([*map(placed.get, range(len(operand.shape)))]).cpu().double()

    fibre = project({mode: basis[:1] for mode, basis in bases.items()})
    weighting = {mode: bases[mode][:1] for mode in others}
    weighting[unsolved] = normalize(fibre.reshape(1, -1), eps=1e-300)
    core = project(weighting | {left: bases[left], right: bases[right]})
    u, _, vh = torch.linalg.svd(core.movedim((left, right), (0, 1)).flatten(1))
    for mode, turn in ((left, u.T), (right, vh)):
        turned = turn @ bases[mode]
        bases[mode] = turned * signs(turned)
