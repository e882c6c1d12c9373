import torch
from torch import Tensor

# Passes stop once one moves by less than this share of the whole step, in squares.
SETTLED = 1e-24


def nnls(normal: Tensor, slope: Tensor, current: Tensor, inverse: Tensor, passes: int) -> Tensor:
    slope, step = slope.clone(), torch.zeros_like(slope)
    for _ in range(passes):
        before = step.clone()
        for k in range(slope.shape[2]):
            moved = torch.maximum(step[..., k] + slope[..., k] * inverse[..., k], -current[..., k])
            slope -= (moved - step[..., k])[..., None] * normal[:, :, k]
            step[..., k] = moved
        if (step - before).square().sum() <= SETTLED * step.square().sum():
            break
    return step
