import torch
from torch import Tensor


def eliminated(matrices: Tensor, shifts: Tensor, triangular: bool) -> Tensor:
    identity = torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device)
    shifted = matrices + shifts[:, None, None] * identity
    if triangular:
        return torch.linalg.solve_triangular(torch.linalg.cholesky(shifted), identity, upper=False)
    return torch.linalg.inv(shifted)
