"""Starting points. A start's weights are zero unless the user gave them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operand import Operand, times_power_of_two
from warpfit.solvers.subspace import leading_subspace, signs

# Singular vectors of structured data can be exactly orthogonal to it, which ALS never leaves.
_JITTER = 1e-4


class Start(NamedTuple):
    weights: Tensor  # (rank,), float64
    factors: list[Tensor]  # (rank, size), rows of length 1


def _directions(rng: np.random.Generator, rank: int, size: int, device: torch.device) -> Tensor:
    rows = rng.standard_normal((rank, size))
    return torch.from_numpy(rows / np.linalg.norm(rows, axis=1, keepdims=True)).to(device)


def random_start(operand: Operand, rank: int, rng: np.random.Generator) -> Start:
    factors = [_directions(rng, rank, size, operand.device) for size in operand.shape]
    return Start(factors[0].new_zeros(rank), [factor.to(operand.dtype) for factor in factors])


def svd_start(operand: Operand, rank: int, modes: Sequence[int], rng: np.random.Generator) -> Start:
    """Leading singular vectors, padded with random rows. `modes[0]`, solved first, needs none."""
    start = random_start(operand, rank, rng)
    bases = {mode: leading_subspace(operand, mode, rank) for mode in modes[1:]}
    if len(bases) > 1 and min(map(len, bases.values())) > 0:
        _pair_up(operand, bases)
    for mode, basis in bases.items():
        jitter = _directions(np.random.default_rng(mode), *basis.shape, device=operand.device)
        start.factors[mode][: len(basis)] = torch.nn.functional.normalize(basis + _JITTER * jitter)
    return start


def _pair_up(operand: Operand, bases: dict[int, Tensor]) -> None:
    """Turn the two largest bases within their spans, so that their r-th rows belong together.

    Where singular values are close, each mode's vectors are an arbitrary mix of the components,
    and ALS then often fits one component twice and misses another. The SVD of one weighted
    slice of the data turns both modes the same way.
    """
    left, right = sorted(bases, key=lambda mode: len(bases[mode]))[-2:]

    def project(rows: dict[int, Tensor]) -> Tensor:
        order = range(len(operand.shape))
        return operand.ttm_chain([rows[m].to(operand.dtype) if m in rows else None for m in order])

    firsts = {mode: basis[:1] for mode, basis in bases.items()}
    (unsolved,) = set(range(len(operand.shape))) - set(bases)
    fibre = project(firsts).reshape(1, -1).double()
    firsts[unsolved] = torch.nn.functional.normalize(fibre, eps=1e-300)
    core = project(firsts | {left: bases[left], right: bases[right]})
    matrix = core.movedim((left, right), (0, 1)).reshape(len(bases[left]), len(bases[right]))
    u, _, vh = torch.linalg.svd(matrix.cpu().double())
    for mode, turn in ((left, u.T), (right, vh)):
        turned = turn.to(operand.device) @ bases[mode]
        bases[mode] = turned * signs(turned)


def given_start(
    operand: Operand, weights: Tensor, factors: Sequence[Tensor], rng: np.random.Generator
) -> Start:
    """From the user's float64 model. A zero column has no direction, so it gets a random one."""
    start = random_start(operand, len(weights), rng)
    for rows, factor in zip(start.factors, factors, strict=True):
        lengths = factor.norm(dim=1, keepdim=True)
        rows.copy_(torch.where(lengths > 0, factor / lengths, rows))
        weights = weights * lengths[:, 0]
    return Start(times_power_of_two(weights, -operand.exponent), start.factors)
