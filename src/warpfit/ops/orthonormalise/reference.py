import torch
from torch import Tensor


def orthonormalise(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T.contiguous()
