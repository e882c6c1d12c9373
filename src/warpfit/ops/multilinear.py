"""Mode products of small tensors, such as a Tucker core, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpfit.ops.tiling import around
from warpfit.runtime.device import is_gpu

Matrices = Sequence[Tensor | None]  # one for each mode; None leaves a mode alone


def unfold(x: Tensor, mode: int) -> Tensor:
    return x.movedim(mode, 0).reshape(x.shape[mode], -1)


def fold(rows: Tensor, shape: Sequence[int], mode: int) -> Tensor:
    """The inverse of `unfold` for a tensor of `shape`, with any number of rows."""
    return rows.view(-1, *shape[:mode], *shape[mode + 1 :]).movedim(0, mode)


def mode_product(x: Tensor, matrix: Tensor, mode: int) -> Tensor:
    """`matrix` is `(new size, size)`."""
    before, size, after = around(x.shape, mode, mode + 1)
    if after == 1:
        product = torch.mm(x.reshape(before, size), matrix.T)
    else:
        product = torch.bmm(matrix.expand(before, -1, -1), x.reshape(before, size, after))
    return product.view(*x.shape[:mode], len(matrix), *x.shape[mode + 1 :])


def mode_products(x: Tensor, matrices: Matrices) -> Tensor:
    steps = [(mode, matrix) for mode, matrix in enumerate(matrices) if matrix is not None]
    # What shrinks the tensor most goes first, and what grows it most goes last.
    for mode, matrix in sorted(steps, key=lambda step: step[1].shape[0] / step[1].shape[1]):
        x = mode_product(x, matrix, mode)
    return x


def diagonal_core(weights: Tensor, order: int) -> Tensor:
    """That of a CP model, seen as a Tucker model."""
    core = weights.new_zeros([len(weights)] * order)
    core[(torch.arange(len(weights)),) * order] = weights
    return core


def without(matrices: Matrices, mode: int) -> list[Tensor | None]:
    return [None if m == mode else matrix for m, matrix in enumerate(matrices)]


def transposes(matrices: Matrices) -> list[Tensor | None]:
    return [None if matrix is None else matrix.T for matrix in matrices]


def grams(matrices: Matrices) -> list[Tensor | None]:
    return [None if matrix is None else matrix @ matrix.T for matrix in matrices]


def normal_matrix(core: Tensor, others: Matrices, mode: int) -> Tensor:
    """For solving for one factor of a Tucker model, from the other factors' Gram matrices."""
    return unfold(mode_products(core, others), mode) @ unfold(core, mode).T


def converted(matrices: Matrices, *how: object) -> list[Tensor | None]:
    return [None if matrix is None else matrix.to(*how) for matrix in matrices]  # type: ignore[call-overload]


def add_product(sums: Tensor, a: Tensor, b: Tensor) -> None:
    """`sums += a @ b`, for factors in bfloat16 and sums in float32."""
    if is_gpu(sums.device):
        torch.addmm(sums, a, b, out_dtype=sums.dtype, out=sums)
    else:
        sums += a.float() @ b.float()  # `addmm_` may round at each term, and lose small ones
