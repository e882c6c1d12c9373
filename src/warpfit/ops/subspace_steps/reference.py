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
    # The copy keeps the order in memory as far as it can, since a transposing one is far slower.
    *others, last = range(fibres.ndim)
    others.sort(key=fibres.stride, reverse=True)
    is_last, size = fibres.stride(last) <= min(fibres.stride()), basis.shape[1]
    wide = fibres.permute([*others, last] if is_last else [last, *others])
    wide = wide.to(torch.float64, memory_format=torch.contiguous_format)
    y = wide.reshape(-1, size) if is_last else wide.reshape(size, -1).T
    first = projected = total(basis @ y.T)
    for _ in range(steps):
        basis = orthonormalise((projected @ y).mul_(scale).mul_(scale))
        projected = total(basis @ y.T)
    squares = torch.stack([torch.linalg.vector_norm(p) for p in (first, projected)]).mul_(scale)
    stored = projected.view(-1, *(fibres.shape[axis] for axis in others))
    in_order = stored.permute(0, *(1 + others.index(axis) for axis in range(last))).flatten(1)
    return Subspace(basis, basis.to(fibres.dtype), in_order, squares.square_())
