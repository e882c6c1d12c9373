from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.ops.orthonormalise import orthonormalise


class Subspace(NamedTuple):
    basis: Tensor  # orthonormal rows
    narrow: Tensor  # the same in the fibres' type
    projected: Tensor  # (count, fibres): the fibres on that basis
    squares: Tensor  # (2,): the squared norm of the scaled projection, before and after


def subspace_steps(
    fibres: Tensor,
    basis: Tensor,
    steps: int,
    scale: float,
    total: Callable[[Tensor], Tensor] = lambda sums: sums,
    orthonormalise: Callable[[Tensor], Tensor] = orthonormalise,
) -> Subspace:
    """The last two serve where `fibres` and `basis` are only a part of their length."""
    y = fibres.to(torch.float64, memory_format=torch.contiguous_format).reshape(-1, basis.shape[1])
    first = projected = total(basis @ y.T)
    for _ in range(steps):
        basis = orthonormalise((projected * scale * scale) @ y)
        projected = total(basis @ y.T)
    squares = torch.stack([first, projected]).mul_(scale).square_().sum((1, 2))
    return Subspace(basis, basis.to(fibres.dtype), projected, squares)
