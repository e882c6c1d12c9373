import torch
from torch import Tensor

from warpfit.ops.ragged.runs import Runs


def grams(z: Tensor, runs: Runs) -> Tensor:
    return torch.stack([own @ own.mT for own in z.double().split(runs.sizes.tolist(), 2)], 1)


def products(z: Tensor, matrices: Tensor, runs: Runs) -> Tensor:
    pairs = zip(matrices.unbind(1), z.double().split(runs.sizes.tolist(), 2), strict=True)
    return torch.cat([matrix.mT @ own for matrix, own in pairs], 2).to(z.dtype)
