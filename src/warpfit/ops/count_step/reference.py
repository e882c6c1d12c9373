from torch import Tensor

from warpfit.ops.count_step.config import FARTHEST, GROWING, LEAST


def count_step(
    factor: Tensor, previous: Tensor, numerator: Tensor, denominator: Tensor, controls: Tensor
) -> None:
    (momentum, lift), least = controls.T[..., None, None], LEAST[factor.dtype]
    ratio = (numerator / denominator).where(denominator > 0, 0)
    lifted = factor.maximum(lift * factor.mean(1, keepdim=True) * (ratio > GROWING))
    plain = lifted.mul_(ratio).clamp_(min=least)
    trend = (plain / previous).clamp_(1 / FARTHEST, FARTHEST)
    factor[:], previous[:] = trend.pow_(momentum).mul_(plain).clamp_(min=least), plain
