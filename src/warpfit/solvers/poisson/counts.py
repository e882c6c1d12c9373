"""What the Poisson loss needs to know of its data."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from warpfit.data.operands.protocols import CountOperand
from warpfit.ops.divergence import Divergence

_MOST_CELLS_IN_FLOAT32 = 1e24  # beyond this, a count over the mean of all cells could overflow


class Counts:
    """Within a fit, the data is scaled to a mean of 1, and so is the model."""

    def __init__(self, operand: CountOperand) -> None:
        self.operand, cells = operand, math.prod(operand.shape)
        if cells > _MOST_CELLS_IN_FLOAT32 and operand.dtype == torch.float32:
            raise ValueError(f"{cells:.1e} cells are too many for float32. Use dtype='float64'")
        flat = [rows / math.sqrt(rows.shape[2]) for rows in self._ones(1)]
        sums = [*operand.mttkrps(flat, range(len(flat)))]
        self.has_counts = [each.flatten() > 0 for each in sums]  # for each mode's slices
        self.total = float(sums[0].double().sum()) * math.sqrt(cells / operand.shape[0])
        self.cells = cells * (operand.missing.observed_share if operand.missing else 1)
        self.loss = Divergence(1, self.cells / self.total if self.total else 1.0)

    def _ones(self, rank: int) -> list[Tensor]:
        dtype, device = self.operand.dtype, self.operand.device
        return [torch.ones(1, rank, n, dtype=dtype, device=device) for n in self.operand.shape]

    def spread(self, weights: Tensor, factors: Sequence[Tensor]) -> list[Tensor]:
        """Models with `weights (models, rank)` in the operand's unit, as the factors of a fit."""
        means = [rows.double().mean(2, keepdim=True) for rows in factors]
        share = reduce(Tensor.mul, means, weights[..., None] * self.loss.scale) ** (1 / len(means))
        scales = ((share / mean).nan_to_num_(0) for mean in means)
        pairs = zip(factors, scales, strict=True)
        return [(rows * scale).to(self.operand.dtype).contiguous() for rows, scale in pairs]

    def totals(self, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """Of models over the observed cells. The factors' rows have length 1."""
        if (missing := self.operand.missing) is None:
            sums = reduce(Tensor.mul, (rows.double().sum(2) for rows in factors))
        else:
            sums = (next(missing.mask_mttkrps(factors, [0])).double() * factors[0]).sum(2)
        return (weights * sums).sum(1)

    def deviance(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        """Of one model, in the operand's unit."""
        found = self.operand.divergence(self.spread(weights, factors), self.loss)
        return 2 * float(found) / self.loss.scale

    def null_deviance(self) -> float:
        """That of the mean."""
        return 2 * float(self.operand.divergence(self._ones(1), self.loss)) / self.loss.scale
