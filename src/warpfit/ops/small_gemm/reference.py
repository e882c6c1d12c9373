import torch
from torch import Tensor


def gemm(a: Tensor, b: Tensor, c: Tensor, alpha: complex, beta: complex) -> None:
    with torch._C._DisableAutocast():
        if alpha == 0:
            c.mul_(beta) if beta else c.zero_()
        elif a.ndim == b.ndim == 3 and len(a) == len(b) == len(c) and c.ndim == 3:
            c.baddbmm_(a, b, alpha=alpha, beta=beta)
        elif (alpha, beta) == (1, 0) and c.is_contiguous() and not c.is_conj():
            torch.matmul(a, b, out=c)
        elif beta:
            c.mul_(beta).add_(a @ b, alpha=alpha)
        else:
            c.copy_((a @ b).mul_(alpha))
