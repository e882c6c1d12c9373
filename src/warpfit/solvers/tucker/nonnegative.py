"""Tucker with bounds: HALS for the factors, and accelerated projected gradient for the core."""

from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from warpfit.data.operands.protocols import TtmOperand
from warpfit.ops.core_step import core_step
from warpfit.ops.multilinear import (
    Matrices,
    converted,
    fold,
    grams,
    mode_product,
    mode_products,
    normal_matrix,
    unfold,
    without,
)
from warpfit.ops.row_step import row_step

RELAXATION = 1.5


class Nonnegative:
    """Factors have rows of length 1. The core is non-negative if every one of the `modes` is."""

    core: Tensor

    def __init__(self, operand: TtmOperand, factors: Matrices, modes: Collection[int]) -> None:
        self._whole, self._shards = operand.squared_norm or 1, operand.shards
        self.factors, self.bounded = self._shards.owned(factors), modes
        self._modes = [mode for mode, factor in enumerate(factors) if factor is not None]
        self.damping = max(100 * operand.noise, 1e-12)

    def start_core(self, operand: TtmOperand, core: Tensor | None) -> None:
        projection = operand.ttm_chain(converted(self.factors, operand.dtype)).double()
        self.core = torch.zeros_like(projection) if core is None else core
        self._update_core(projection)

    def _grams(self, factors: Matrices) -> Matrices:
        total = self._shards.all_reduce
        return [gram if gram is None else total(gram, m) for m, gram in enumerate(grams(factors))]

    def sweeps(self, operand: TtmOperand, count: int) -> Iterator[Tensor]:
        """As `Hooi.sweeps`."""
        matrices = converted(self.factors, operand.dtype)
        chains = operand.local.ttm_chains(matrices, self._modes * count)
        for _ in range(count):
            gains = []
            for mode in self._modes:
                y = unfold(chain := next(chains), mode).double()
                factor, gain = self._update_factor(mode, y)
                gains.append(gain)
                matrices[mode] = factor.to(operand.dtype)
            projection = fold(self._shards.all_reduce(factor @ y, mode), chain.shape, mode)
            gain, explained = self._update_core(projection)
            yield torch.stack([explained - sum(gains, gain), explained])[None] / self._whole

    def _update_factor(self, mode: int, y: Tensor) -> tuple[Tensor, Tensor]:
        old, slices = self.factors[mode], unfold(self.core, mode)
        assert old is not None
        normal = normal_matrix(self.core, self._grams(without(self.factors, mode)), mode)
        # Scaled to a unit diagonal, so that damping treats weak and strong slices alike.
        sizes = normal.diagonal().clamp(min=1e-290).sqrt()
        rows, gain = row_step(
            (normal / sizes / sizes[:, None])[None, None],
            (y @ slices.T / sizes)[None],
            (old.T * sizes)[None],
            nonnegative=mode in self.bounded,
            relaxation=RELAXATION,
            damping=self.damping,
        )
        new = (rows[0] / sizes).T
        lengths = self._shards.lengths(new, mode)
        # A row at zero keeps its direction, so that the core can bring it back.
        self.factors[mode] = factor = (new / lengths).where(lengths > 0, old).contiguous()
        self.core = mode_product(self.core, lengths[:, 0].diag(), mode)
        return factor, self._shards.all_reduce(gain, mode)[0]

    def _update_core(self, projection: Tensor) -> tuple[Tensor, Tensor]:
        normals = self._grams(self.factors)
        descent = projection - mode_products(self.core, normals)  # the negative gradient
        if len(self.bounded) == projection.ndim:
            step = core_step(self.core, descent, normals)
        else:
            step = mode_products(descent, [n if n is None else self._inverse(n) for n in normals])
        gain = (step * (2 * descent - mode_products(step, normals))).sum()
        explained = (self.core * (projection + descent)).sum() + gain.clamp(min=0)
        self.core = (self.core + step).where(gain > 0, self.core)  # momentum may overshoot
        return gain.clamp(min=0), explained

    def _inverse(self, normal: Tensor) -> Tensor:
        """N (N + damping)⁻², which like a pseudo-inverse leaves out what N does not determine."""
        inverse, zeros = normal[None], torch.zeros_like(normal)[None]
        rule = partial(row_step, nonnegative=False, relaxation=1.0, damping=self.damping)
        for _ in range(2):
            inverse, _ = rule(normal[None, None], inverse, zeros)
        return inverse[0]
