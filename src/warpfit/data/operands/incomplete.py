"""What any operand can learn of its missing cells from MTTKRPs of its mask."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from warpfit.data.operands.protocols import Missing, MttkrpOperand
from warpfit.ops.multilinear import diagonal_core, grams, mode_products


class Incomplete(MttkrpOperand, Missing):
    """An operand that is its own `Missing`."""

    @property
    def missing(self) -> "Incomplete | None":
        return self

    @cached_property
    def _counts(self) -> list[Tensor]:
        ones = [torch.ones(1, 1, size, dtype=self.dtype, device=self.device) for size in self.shape]
        return [count.flatten() for count in self.mask_mttkrps(ones, range(len(ones)))]

    @cached_property
    def observed_share(self) -> float:
        return float(self._counts[0].double().sum()) / math.prod(self.shape)

    @cached_property
    def seen(self) -> list[Tensor]:
        return [count > 0 for count in self._counts]

    def residual_chain(self, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
        core, wide = diagonal_core(weights, len(factors)), [factor.double() for factor in factors]
        return self.filled(core, wide).ttm_chain(factors) - mode_products(core, grams(wide))

    def row_grams(
        self, factors: Sequence[Tensor], schedule: Sequence[int], grams: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Entry (r, s) is an MTTKRP of the mask, on the products of components r and s."""
        rank, device = factors[0].shape[1], self.device
        first, second = torch.triu_indices(rank, rank, device=device)
        pair_of = torch.empty(rank, rank, dtype=torch.long, device=device)
        pair_of[first, second] = pair_of[second, first] = torch.arange(len(first), device=device)
        pairs = [factor[:, first] * factor[:, second] for factor in factors]
        for mode, sums in zip(schedule, self.mask_mttkrps(pairs, schedule), strict=True):
            yield sums.mT.double().index_select(2, pair_of.flatten()).unflatten(2, (rank, rank))
            torch.mul(factors[mode][:, first], factors[mode][:, second], out=pairs[mode])

    def row_grams_workspace(self, models: int, rank: int, schedule: Sequence[int]) -> int:
        pairs = models * rank * (rank + 1) // 2
        return self.mttkrp_workspace(pairs, schedule) + 16 * pairs * sum(self.shape)
