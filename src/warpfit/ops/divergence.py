"""The beta-divergence of a model from each cell, as divergence.cuh has it for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor


class Divergence(NamedTuple):
    """The data times `scale` is what the model fits, and has a root mean square near 1."""

    beta: float  # 2 is half the squared error, 1 is Kullback-Leibler and 0 is Itakura-Saito
    scale: float

    def floor(self, dtype: torch.dtype) -> float:
        """The least that a model counts as, so that its powers stay in range."""
        digits = 24 if dtype == torch.float32 else 60
        return 10 ** (-digits / max(2 - self.beta, 2))

    def gradient_parts(self, x: Tensor, model: Tensor) -> tuple[Tensor, Tensor | None]:
        """x·model^(β − 2) for a scaled `x`, and model^(β − 1), or None for 1. It reuses `model`."""
        if self.beta == 2:
            return x.expand_as(model), model
        model.clamp_(min=self.floor(model.dtype))
        if self.beta == 1:
            return torch.div(x, model, out=model), None
        denominator = model.pow(self.beta - 1)
        return torch.div(x, model, out=model).mul_(denominator), denominator

    def terms(self, x: Tensor, model: Tensor) -> Tensor:
        """Each cell's divergence, for a float64 `model`."""
        beta, cells = self.beta, x.double() * self.scale
        if beta == 2:
            return (model - cells).square_().div_(2)
        model = model.clamp(min=self.floor(x.dtype)).where(cells > 0, model)
        if beta == 1:
            return (cells * (cells / model).log_()).where(cells > 0, 0).add_(model - cells)
        if beta == 0:
            return cells / model - (cells / model).log_() - 1
        mixed = (cells * model ** (beta - 1)).where(cells > 0, 0)
        return (cells**beta + (beta - 1) * model**beta - beta * mixed) / (beta * (beta - 1))
