"""The data without the cells that a fold holds out, in whichever way it is stored."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warpfit.data.operands.centred import CentredOperand
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.entries import Entries
from warpfit.data.operands.incomplete import Incomplete
from warpfit.data.operands.masked import MaskedOperand
from warpfit.data.operands.pattern import Pattern
from warpfit.data.operands.protocols import Held, Operand, TtmOperand
from warpfit.data.operands.sharded import ShardedOperand
from warpfit.data.operands.sparse import SparseOperand, StoredOperand
from warpfit.data.operands.streamed import StreamedOperand
from warpfit.data.operands.streamed_sparse import StreamedSparseOperand
from warpfit.ops.multilinear import Matrices


class _KeptEntries(Entries):
    """Each order is taken from the whole's when it is needed. `count` is only a bound."""

    def __init__(self, whole: Entries, pattern: Pattern) -> None:
        self.shape, self.count = whole.shape, whole.count
        self.dtype, self.device = whole.dtype, whole.device
        self._whole, self._pattern, self._orders, self._matrices = whole, pattern, {}, {}

    def _sorted(self, mode: int) -> tuple[Tensor, Tensor]:
        indices, values = self._whole.by(mode)
        return indices[:, kept := self._pattern.at(indices)], values[kept]


class SparseFold(Incomplete, SparseOperand):
    """Absent cells are zeros, unless they are held out or among the `holes`. It takes CP models."""

    def __init__(self, entries: Entries, holes: Entries | None, pattern: Pattern) -> None:
        super().__init__(_KeptEntries(entries, pattern))
        self.holes, self.pattern = holes and _KeptEntries(holes, pattern), pattern

    @classmethod
    def empty_like(cls, data: Operand, pattern: Pattern) -> "SparseFold":
        """It knows all about the missing cells of a fold of complete data, and needs no pass."""
        indices = torch.empty(len(data.shape), 0, dtype=torch.long, device=data.device)
        return cls(Entries(indices, indices[0].to(data.dtype), data.shape), None, pattern)

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        for mode in schedule:
            sums = self.pattern.mttkrp(wide := [factor.double() for factor in factors], mode)
            yield sums - self.holes.mttkrp_of_models(wide, mode) if self.holes else sums

    def _observed_norms(self, weights: Tensor, factors: Sequence[Tensor], mode: int) -> Tensor:
        norms = self.pattern.slice_norms(weights, factors, mode)
        return norms - self.holes.slice_sums(weights, factors, mode)[3] if self.holes else norms

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        norm = float(self._observed_norms(weights, wide := [f.double() for f in factors], 0).sum())
        return max(self.squared_norm - 2 * self._overlap(weights, wide) + norm, 0)

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        wide = [factor.double() for factor in factors if factor is not None]
        sums = self.entries.slice_sums(scales, wide, mode)
        sums[0] += (self._observed_norms(scales, wide, mode) - sums[3]).clamp_(min=0)
        sums[2] = self._counts[mode]
        return sums[:3]

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        raise NotImplementedError


def training_set(whole: Held, pattern: Pattern) -> Held:
    """Only sparse data that is held has its kept cells copied."""
    kept: Held
    if isinstance(whole, DenseOperand):
        kept = MaskedOperand.within(whole, pattern.mask(whole.modes))
    elif isinstance(whole, StoredOperand):
        kept = StoredOperand(_KeptEntries(whole.entries, pattern))
    elif isinstance(whole, SparseOperand):
        kept = SparseFold(whole.entries, whole.holes, pattern)
    elif isinstance(whole, CentredOperand):
        kept = CentredOperand(training_set(whole.inner, pattern), whole.offset)
    elif isinstance(whole, StreamedOperand):
        kept = whole.masked_by(lambda *run: pattern.narrowed(whole.cut, *run).mask(whole.modes))
    elif isinstance(whole, StreamedSparseOperand):
        kept = whole.with_slabs(lambda s, *run: training_set(s, pattern.narrowed(whole.cut, *run)))
    else:
        assert isinstance(whole, ShardedOperand)
        kept = whole.around(training_set(whole.own, pattern.narrowed(whole.cut, *whole.own_run)))
    kept.exponent, kept.extremes = whole.exponent, whole.extremes
    return kept


def training_bytes(whole: Operand, folds: int) -> int:
    """An upper estimate of what the training sets of so many folds allocate, in this process."""
    if isinstance(whole, ShardedOperand):
        return training_bytes(whole.own, folds)
    if isinstance(whole, CentredOperand):
        return training_bytes(whole.inner, folds)
    if isinstance(whole, StreamedOperand):
        return 3 * math.prod(whole.shape) // whole.shape[whole.cut] * max(whole.slab_sizes)
    if isinstance(whole, DenseOperand):
        return (folds + 2) * math.prod(whole.shape)
    order = len(whole.shape)
    entry = 8 * order + whole.dtype.itemsize  # in one order, with its mark
    if isinstance(whole, StreamedSparseOperand):
        return entry * max(slab.count for slab in whole.slabs)
    assert isinstance(whole, SparseOperand)
    count = whole.entries.count * (2 if isinstance(whole, StoredOperand) else 1)
    return (folds - 1) * order * entry * (count + (whole.holes.count if whole.holes else 0))
