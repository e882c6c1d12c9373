"""How an estimate of the gradient moves the weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def unflatten(flat: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """Views of one vector, in the shapes of the parameters."""
    parts = flat.split([p.numel() for p in parameters])
    return [part.view(p.shape) for part, p in zip(parts, parameters, strict=True)]


@dataclass
class WeightUpdate:
    """All that it uses is on the device, so that a graph can replay it."""

    parameters: list[Tensor]
    gradient: Tensor  # flat
    rate: Tensor

    def set_rate(self, lr: float, step: int) -> None:
        self.rate.fill_(lr)

    def _descend(self, gradient: Tensor, direction: Tensor) -> None:
        self.gradient.copy_(gradient)
        torch._foreach_sub_(self.parameters, unflatten(direction.mul_(self.rate), self.parameters))


@dataclass
class AdamUpdate(WeightUpdate):
    moments: Tensor  # (2, weights)

    def set_rate(self, lr: float, step: int) -> None:
        self.rate.fill_(lr * math.sqrt(1 - _BETAS[1] ** step) / (1 - _BETAS[0] ** step))

    def __call__(self, gradient: Tensor, losses: Tensor) -> None:
        mean, squares = self.moments
        mean.lerp_(gradient, 1 - _BETAS[0])
        squares.lerp_(gradient.square(), 1 - _BETAS[1])
        self._descend(gradient, mean / squares.sqrt().add_(_EPSILON))


@dataclass
class NaturalGradientUpdate(WeightUpdate):
    """Separable NES (Wierstra et al. 2014), which adapts the sigma of each weight too."""

    noise: Noise
    sigma_lr: float

    def __call__(self, gradient: Tensor, losses: Tensor) -> None:
        sigma = self.noise.sigma
        self._descend(gradient, gradient * sigma.square())
        # Rounding alone must not count as a spread.
        spread, mean = torch.std_mean(losses, correction=0)
        least = torch.finfo(sigma.dtype).eps * mean.abs()
        utilities = ((losses - mean) / spread).where(spread > least, 0).sum(0)
        sums = perturb.correlate(utilities, len(sigma), self.noise, squared=True)[0]
        sigma.mul_(sums.mul_(-self.sigma_lr / 2 / losses.numel()).exp_())
        sigma.clamp_(min=math.sqrt(torch.finfo(sigma.dtype).tiny))
