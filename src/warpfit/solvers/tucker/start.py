"""Starting factors: float64 rows `(rank, size)` on the device, or None for a mode left alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operand import Operand
from warpfit.ops.multilinear import converted
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.solvers.subspace import scramble

Ranks = Sequence[int | None]

# The Gram matrix of a mode this short costs about two passes, and makes further steps free.
_SHORT_MODE = 256
_STEPS_ON_GRAM, _STEPS_ON_DATA = 4, 2


def iterated_basis(operand: Operand, mode: int, rank: int) -> Tensor:
    """Nearly the leading singular vectors, by subspace iteration that never waits for the device."""
    size = operand.shape[mode]
    basis = scramble(rank, size, mode).to(operand.device, non_blocking=True)
    gram = operand.gram(mode) if size <= min(_SHORT_MODE, 16 * rank) else None

    def scaled(image: Tensor) -> Tensor:
        return image / torch.linalg.vector_norm(image, float("inf")).add_(1e-300)

    if gram is None:
        for _ in range(_STEPS_ON_DATA):
            basis = orthonormalise(scaled(operand.gram(mode, basis.to(operand.dtype))))
    else:
        gram = scaled(gram)
        for _ in range(_STEPS_ON_GRAM):
            basis = orthonormalise(basis @ gram)
    return basis


def hosvd(operand: Operand, ranks: Ranks) -> list[Tensor | None]:
    """Sequentially truncated: each mode's basis shrinks the data for the next."""
    factors: list[Tensor | None] = [None] * len(ranks)
    wanted = [(rank / operand.shape[mode], mode, rank) for mode, rank in enumerate(ranks) if rank]
    for turn, (_, mode, rank) in enumerate(sorted(wanted), 1):
        factors[mode] = basis = iterated_basis(operand, mode, rank)
        if turn < len(wanted):
            operand = operand.truncated(mode, basis.to(operand.dtype))
    return factors


def random_factors(operand: Operand, ranks: Ranks, rng: np.random.Generator) -> list[Tensor | None]:
    draws = [
        torch.from_numpy(rng.standard_normal((rank, size))) if rank else None
        for rank, size in zip(ranks, operand.shape, strict=True)
    ]
    return converted(draws, operand.device)


def filled_with_mean(operand: Operand) -> Operand:
    """Slices with no observed cell get zeros, and then keep them."""
    if (missing := operand.missing) is None:
        return operand
    level = [seen.double()[None] / len(seen) ** 0.5 for seen in missing.seen]
    mean = operand.ttm_chain(converted(level, operand.dtype)).double() / missing.observed_share
    return missing.filled(mean, level)
