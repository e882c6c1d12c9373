import math

import torch
from torch import Tensor

from warpfit.ops.core_step.config import STEPS
from warpfit.ops.multilinear import Matrices, mode_products


def core_step(core: Tensor, gradient: Tensor, normals: Matrices) -> Tensor:
    # A row sum bounds the largest eigenvalue, and closely for non-negative factors.
    scaled = [n if n is None else n / n.sum(1).max() for n in normals]
    pull = gradient / math.prod(n.sum(1).max() for n in normals if n is not None)
    step = ahead = torch.zeros_like(gradient)
    least = -core
    for turn in range(STEPS):
        latest = torch.maximum(ahead + pull - mode_products(ahead, scaled), least)
        step, ahead = latest, latest.lerp(step, -turn / (turn + 3))
    return step
