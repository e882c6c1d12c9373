import torch
from torch import Tensor


def nnls(
    normal: Tensor, slope: Tensor, current: Tensor, inverse: Tensor, passes: int, settled: float
) -> Tensor:
    slope, step = slope.clone(), torch.zeros_like(slope)
    for _ in range(passes):
        before = step.clone()
        for k in range(slope.shape[2]):
            moved = torch.maximum(step[..., k] + slope[..., k] * inverse[..., k], -current[..., k])
            slope -= (moved - step[..., k])[..., None] * normal[:, :, k]
            step[..., k] = moved
        if (step - before).square().sum() <= settled * step.square().sum():
            break
    return step
