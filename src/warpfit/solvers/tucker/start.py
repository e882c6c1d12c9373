"""Starting factors: float64 rows `(rank, size)` on the device, or None for a mode left alone."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.protocols import TtmOperand
from warpfit.ops.multilinear import converted
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.ops.subspace_steps import subspace_steps
from warpfit.solvers.subspace import positive_parts, scramble

Ranks = Sequence[int | None]

# The Gram matrix of a mode this short costs no more than the steps on the data would.
_SHORT_MODE = 128
_STEPS = 2


@lru_cache(maxsize=16)
def _short_scramble(rank: int, size: int, device: torch.device) -> Tensor:
    return scramble(rank, size, 0).to(device)


def iterated_basis(operand: TtmOperand, mode: int, rank: int, squared_norm: float) -> Tensor:
    """Nearly the leading singular vectors, by subspace iteration that never waits for the device.

    `squared_norm` is that of the operand, or a bound on it.
    """
    size, scale = operand.shape[mode], 1 / (squared_norm or 1)
    if size <= min(_SHORT_MODE, 16 * rank):
        start = _short_scramble(rank, size, operand.device)
        return subspace_steps(operand.gram(mode).T, start, _STEPS, scale).basis
    basis = scramble(rank, size, 0).to(operand.device, non_blocking=True)
    for _ in range(_STEPS):
        basis = orthonormalise(operand.gram(mode, basis.to(operand.dtype)) * scale)
    return basis


def hosvd(operand: TtmOperand, ranks: Ranks, squared_norm: float) -> list[Tensor | None]:
    """Sequentially truncated: each mode's basis shrinks the data for the next."""
    factors: list[Tensor | None] = [None] * len(ranks)
    wanted = [(rank / operand.shape[mode], mode, rank) for mode, rank in enumerate(ranks) if rank]
    for turn, (_, mode, rank) in enumerate(sorted(wanted), 1):
        factors[mode] = basis = iterated_basis(operand, mode, rank, squared_norm)
        if turn < len(wanted):
            operand = operand.truncated(mode, basis.to(operand.dtype))
    return factors


def random_factors(
    operand: TtmOperand, ranks: Ranks, rng: np.random.Generator
) -> list[Tensor | None]:
    draws = [
        torch.from_numpy(rng.standard_normal((rank, size))) if rank else None
        for rank, size in zip(ranks, operand.shape, strict=True)
    ]
    return converted(draws, operand.device)


def nonnegative_basis(basis: Tensor) -> Tensor:
    """Rows with nearly the span of orthonormal `basis`, each alone in one pure slice.

    Successive projection finds those slices. If the data has non-negative parts, each seen alone
    somewhere, these rows are the parts.
    """
    rows = basis.cpu()
    sizes = rows[0].abs() + rows[0].abs().mean() / 20  # the first row is like the slices' means
    left, pure = rows / sizes, []
    for _ in rows:
        pure.append(int(left.norm(dim=0).argmax()))
        direction = torch.nn.functional.normalize(left[:, pure[-1]], dim=0)
        left -= direction[:, None] * (direction @ left)
    return positive_parts(torch.linalg.solve(rows[:, pure], rows).clamp(min=0)).to(basis.device)


def filled_with_mean(operand: TtmOperand) -> TtmOperand:
    """Slices with no observed cell get zeros, and then keep them."""
    if (missing := operand.missing) is None:
        return operand
    level = [seen.double()[None] / len(seen) ** 0.5 for seen in missing.seen]
    mean = operand.ttm_chain(converted(level, operand.dtype)).double() / missing.observed_share
    return missing.filled(mean, level)
