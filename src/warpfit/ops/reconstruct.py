"""The dense tensor that a model stands for, as a product of two matrices."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.multilinear import Matrices, mode_products, transposes
from warpfit.ops.tiling import around

_MULTIPLIES_A_MOVE = 64


def reconstruct(factors: Sequence[Tensor]) -> Tensor:
    """The sum of the outer products of the rows of `factors (rank, size)`."""
    shape = [factor.shape[1] for factor in factors]
    cut = min(range(1, len(shape)), key=lambda mode: sum(around(shape, mode, mode)))
    return (khatri_rao(factors[:cut]).T @ khatri_rao(factors[cut:])).view(shape)


def tucker_halves(
    core: Tensor, factors: Matrices, shape: Sequence[int]
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield `(part, left, right)`, where `left.T @ right` is that part of the model's first mode.

    `factors` are `(rank, size)`. The cut between the halves is where they cost least.
    """
    expand, ranks, cells = transposes(factors), core.shape, math.prod(shape)
    identity = partial(torch.eye, dtype=core.dtype, device=core.device)

    def cost(split: tuple[int, bool, int]) -> float:
        cut, _, inner = split
        return inner * (
            math.prod(shape[:cut]) + math.prod(shape[cut:]) + cells / _MULTIPLIES_A_MOVE
        )

    # One half holds the core, and the other is a Kronecker product of factors.
    splits = [(cut, True, math.prod(ranks[cut:])) for cut in range(1, len(shape))]
    splits += [(cut, False, math.prod(ranks[:cut])) for cut in range(1, len(shape))]
    cut, core_is_left, inner = min(splits, key=cost)

    def kronecker(matrices: Matrices, sizes: Sequence[int]) -> Tensor:
        pairs = zip(matrices, sizes, strict=True)
        first, *others = (identity(size) if m is None else m for m, size in pairs)
        for factor in others:
            first = (first[:, None, :, None] * factor[:, None]).flatten(2).flatten(0, 1)
        return first

    if core_is_left:
        right = kronecker(factors[cut:], shape[cut:])
    else:
        right = mode_products(core, [*[None] * cut, *expand[cut:]]).reshape(inner, -1)
    most_elements = min(max(cells // 32, 1 << 20), 1 << 24)
    step = max(most_elements // (inner * math.prod(shape[1:cut])), 1)
    for first in range(0, shape[0], step):
        part = slice(first, first + step)
        top = None if factors[0] is None else factors[0][:, part]
        if core_is_left:
            steps = [None, *transposes([top]), *expand[1:cut]]
            slices = (core[part] if top is None else core).flatten(cut).movedim(-1, 0)
            left = mode_products(slices, steps).reshape(inner, -1)
        else:
            top = identity(shape[0])[:, part] if top is None else top
            left = kronecker([top, *factors[1:cut]], shape[:cut])
        yield part, left, right
