import torch
from torch import Tensor


def nnls(
    normal: Tensor, gradient: Tensor, current: Tensor, inverse: Tensor, passes: int, settled: float
) -> Tensor:
    gradient, step = gradient.clone(), torch.zeros_like(gradient)
    for _ in range(passes):
        before = step.clone()
        for k in range(gradient.shape[2]):
            moved = torch.maximum(
                step[..., k] + gradient[..., k] * inverse[..., k], -current[..., k]
            )
            gradient -= (moved - step[..., k])[..., None] * normal[:, :, k]
            step[..., k] = moved
        if (step - before).square().sum() <= settled * step.square().sum():
            break
    return step
