import math

import torch
from torch import Tensor

Scalar = complex | Tensor  # a tensor has an entry for each matrix


def is_zero(scalar: Scalar) -> bool:
    """For all matrices, as far as can be told with no wait for a GPU."""
    return not isinstance(scalar, Tensor) and scalar == 0


def times(scalar: Scalar, matrices: Tensor) -> Tensor:
    """Zero where the scalar is, even for NaN. Finite cells stay, which keeps the gradient."""
    if not isinstance(scalar, Tensor):
        return scalar * matrices if scalar else torch.zeros_like(matrices)
    scalar = scalar[..., None, None]
    return scalar * matrices.masked_fill((scalar == 0) & ~matrices.isfinite(), 0)


def gemm(a: Tensor, b: Tensor, c: Tensor, alpha: Scalar, beta: Scalar) -> None:
    if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        sums = torch.promote_types(c.dtype, torch.float32)
        with torch._C._DisableAutocast():
            c.copy_(times(alpha, a.to(sums) @ b.to(sums)) + times(beta, c.to(sums)))
        return
    if c.is_conj():  # PyTorch's products can lose the conjugation of a strided output
        a, b, c, alpha, beta = a.conj(), b.conj(), c.conj(), alpha.conjugate(), beta.conjugate()
    batch = c.shape[:-2]
    with torch._C._DisableAutocast():
        if alpha == 0:
            c.mul_(beta) if beta else c.zero_()
        elif len(batch) == 1 and a.shape[:-2] == b.shape[:-2]:
            c.baddbmm_(a, b, alpha=alpha, beta=beta)
        elif (alpha, beta) == (1, 0) and c.is_contiguous():
            torch.matmul(a, b, out=c)
        else:  # in one call, so that a 16-bit product is not rounded before it is scaled
            stacks = (
                x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (c, a, b)
            )
            c.copy_(torch.baddbmm(*stacks, alpha=alpha, beta=beta).view(c.shape))
