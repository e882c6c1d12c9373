"""Sparse tensors as operands. Memory goes with the entries and the factors, never the cells."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import starmap

import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.entries import CHAIN_COLUMNS, GRAM_COLUMNS, Entries, coalesced
from warpfit.data.operands.incomplete import Incomplete
from warpfit.data.operands.protocols import Held, TtmOperand
from warpfit.ops import beta_divergence
from warpfit.ops.dispatch import can_capture
from warpfit.ops.divergence import Divergence
from warpfit.ops.multilinear import (
    Matrices,
    converted,
    grams,
    mode_products,
    normal_matrix,
    without,
)
from warpfit.ops.observed import Observed
from warpfit.ops.spmm import spmm
from warpfit.ops.spmm.config import LEAST_RUN
from warpfit.ops.spmm.matrix import SparseMatrix
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import Budget
from warpfit.runtime.precision import Precision

_FEW_CELLS = 1 << 22
_RESOLVED = 1e-3  # a loss under this share of its terms is taken again in float64
NO_TUCKER = "Tucker cannot take mask='stored', since it would fill every absent cell. Use cp"


def _mttkrps(
    entries: Entries, factors: Sequence[Tensor], schedule: Sequence[int]
) -> Iterator[Tensor]:
    return (entries.mttkrp_of_models(factors, mode) for mode in schedule)


def _squares(pieces: Iterable[Tensor], values: Tensor | None = None) -> float:
    """The sum of the squares of `pieces`, less `values`, which lie end to end."""
    total, first = torch.zeros((), dtype=torch.float64), 0
    for piece in pieces:
        error = piece if values is None else piece - values[first : first + len(piece)]
        total, first = total + error.dot(error), first + len(piece)
    return float(total)


def _cp_squared_norm(weights: Tensor, factors: Sequence[Tensor]) -> float:
    return float(weights @ reduce(Tensor.mul, (f @ f.T for f in factors)) @ weights)


def _slice_norms(scales: Tensor, factors: Matrices, mode: int) -> Tensor:
    """The squared norm of each slice of a CP or Tucker model."""
    others, own = grams(without(factors, mode)), factors[mode]
    if scales.ndim == 1:
        normal = reduce(Tensor.mul, (g for g in others if g is not None), scales.outer(scales))
    else:
        normal = normal_matrix(scales, others, mode)
    return normal.diagonal() if own is None else (normal @ own * own).sum(0)


def _divergence(
    x: SparseMatrix, left: Tensor, right: Tensor, loss: Divergence, squared_norm: float
) -> tuple[Tensor, Tensor]:
    """For β of 1 or 2: each model's loss, and the size of the sums that cancel in it."""
    if loss.beta == 1:
        sizes = (left.sum(2, dtype=torch.float64) * right.sum(2, dtype=torch.float64)).sum(1)
        return sizes + spmm(x, left, right, "loss", loss.scale), sizes
    overlaps = (spmm(x, left, right, "plain", loss.scale).double() * left).sum((1, 2))
    left, right = left.double(), right.double()
    sizes = ((left @ left.mT) * (right @ right.mT)).sum((1, 2))
    return (sizes + squared_norm * loss.scale**2) / 2 - overlaps, sizes


class SparseOperand(Held):
    """Absent cells are zeros. `extra` entries add only to its chains and Gram matrices."""

    precision: Precision = "highest"
    holes: Entries | None = None  # ones, in the missing cells that are listed

    def __init__(self, entries: Entries, extra: Entries | None = None) -> None:
        self.entries, self._extra = entries, extra
        self.shape, self.dtype, self.device = entries.shape, entries.dtype, entries.device
        self.nnz, self.budget = entries.count, Budget(entries.device)
        self.capturable, self.noise = can_capture(self.device), torch.finfo(self.dtype).eps

    @cached_property
    def squared_norm(self) -> float:
        return _squares(piece.double() for piece in self.entries.values.split(1 << 22))

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        if len(self.shape) > 2:
            return _mttkrps(self.entries, factors, schedule)
        matrix = self.entries.matrix
        return (spmm(matrix(m), factors[m], factors[1 - m], "plain") for m in schedule)

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        run = LEAST_RUN if len(self.shape) == 2 and is_gpu(self.device) else 100
        rows = 2 * sum(self.shape) + 2 * max(self.shape) + self.entries.count // run
        return (columns + 4) * rows * self.dtype.itemsize

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        chain = self.entries.ttm_chain(matrices)
        return chain if self._extra is None else chain.add_(self._extra.ttm_chain(matrices))

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self.ttm_chain(without(matrices, mode)) for mode in schedule)

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        return self.mttkrp_workspace(CHAIN_COLUMNS, [])

    @cached_property
    def _all_entries(self) -> Entries:
        if (extra := self._extra) is None:
            return self.entries
        indices = torch.cat([self.entries.indices, extra.indices], 1)
        return Entries(
            *coalesced(indices, torch.cat([self.entries.values, extra.values])), self.shape
        )

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        if basis is None:
            basis = torch.eye(self.shape[mode], dtype=self.dtype, device=self.device)
        return self._all_entries.gram(mode, basis).double()

    def cross(self, mode: int, other: Tensor) -> Tensor:
        return self._all_entries.cross(mode, other).double()

    def slice_squares(self, mode: int) -> Tensor:
        return self.entries.slice_squares(mode)

    def gram_workspace(self, mode: int, rows: int) -> int:
        return self.entries.count * (GRAM_COLUMNS * self.dtype.itemsize + 32)

    def truncated(self, mode: int, basis: Tensor) -> TtmOperand:
        cells = math.prod(self.shape) // self.shape[mode] * len(basis)
        if cells > max(self.entries.count, _FEW_CELLS):
            return self
        modes = [*range(len(self.shape))]
        smaller = self.ttm_chain([basis if m == mode else None for m in modes])
        return DenseOperand(smaller.contiguous(), modes, "highest")

    # The absent cells are too many to visit. Their share comes from the model's norm, so in
    # float64 a relative error under about 1e-7 is lost in rounding.

    def _overlap(self, weights: Tensor, wide: Sequence[Tensor]) -> float:
        return float((self.entries.mttkrp(wide, 0) * wide[0].T).sum(0) @ weights)

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        overlap = self._overlap(weights, wide := [factor.double() for factor in factors])
        return max(self.squared_norm - 2 * overlap + _cp_squared_norm(weights, wide), 0)

    def tucker_residual(self, core: Tensor, factors: Matrices) -> float:
        gradient = mode_products(core, grams(factors)) - 2 * self.entries.ttm_chain(factors)
        return max(self.squared_norm + float((core * gradient).sum()), 0)

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        sums = self.entries.slice_sums(scales, factors, mode)
        sums[0] += (_slice_norms(scales, converted(factors, scales.dtype), mode) - sums[3]).clamp_(
            min=0
        )
        sums[2] = math.prod(self.shape) / self.shape[mode]
        return sums[:3]

    @property
    def copy_bytes(self) -> int:
        return self.budget.held

    def taken(self, mode: int, slices: Tensor, size: int) -> "SparseOperand":
        """As `DenseOperand.taken`."""
        return type(self)(self.entries.taken(mode, slices, size))

    # Kullback-Leibler sums over absent cells in closed form, and so does the squared error if none
    # is missing. Other losses take a few dense rows at a time.

    def _observed_sums(self, factors: Sequence[Tensor], mode: int) -> Tensor:
        """The MTTKRP of the mask, with a size of 1 if no cell is missing."""
        if self.missing:
            return next(self.missing.mask_mttkrps(factors, [mode])).clamp_(min=0)
        sums = (factor.sum(2, keepdim=True) for m, factor in enumerate(factors) if m != mode)
        return reduce(Tensor.mul, sums)

    def slice_divergences(self, factors: Sequence[Tensor], mode: int, loss: Divergence) -> Tensor:
        wide = [factor.double() for factor in factors]
        sizes = (self._observed_sums(wide, mode) * wide[mode]).sum(1)
        return (sizes + self.entries.model_sums(wide, mode, "loss", loss.scale)[:, 0]).clamp_(min=0)

    def divergence_workspace(self, columns: int) -> int:
        wide = 8 * self.mttkrp_workspace(2 * columns, []) // self.dtype.itemsize
        return wide + 16 * self.entries.count

    def _mark_missing(self, first: int, rows: Tensor) -> None:
        """Put NaN in the missing cells of these dense rows."""

    def _dense_rows(self, factors: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        step = max(_FEW_CELLS // self.shape[1], 1)
        for first in range(0, self.shape[0], step):
            left = factors[0][..., first : first + step].contiguous()
            rows = left.new_zeros(left.shape[2], self.shape[1])
            self._mark_missing(first, rows)
            self.entries.matrix(0).write_rows(first, rows)
            yield rows, [left, factors[1]]

    def gradient_parts(
        self, factors: Sequence[Tensor], mode: int, loss: Divergence
    ) -> tuple[Tensor, Tensor]:
        if loss.beta == 1:
            if len(self.shape) > 2:
                above = self.entries.model_sums(factors, mode, "quotient", loss.scale)
            else:
                pair = factors[mode], factors[1 - mode]
                above = spmm(self.entries.matrix(mode), *pair, "quotient", loss.scale)
            return above[None], self._observed_sums(factors, mode).to(self.dtype)[None]
        observed = Observed(None) if self.missing else None

        def sums_of(rows: Tensor, pair: list[Tensor]) -> Tensor:
            parts = beta_divergence.gradient_parts(rows, pair, mode, loss, "highest", observed)
            return torch.stack([part.sum(0) for part in parts])

        sums = starmap(sums_of, self._dense_rows(factors))
        both = reduce(Tensor.add_, sums) if mode else torch.cat([*sums], 3)
        return both[:1], both[1:]

    def divergence(self, factors: Sequence[Tensor], loss: Divergence) -> Tensor:
        if loss.beta == 1 and (self.missing or len(self.shape) > 2):
            return self.slice_divergences(factors, 0, loss).sum(1)
        observed, (left, right) = Observed(None) if self.missing else None, factors
        if observed or loss.beta not in (1, 2):
            parts = (
                beta_divergence.divergence(*p, loss, observed) for p in self._dense_rows(factors)
            )
            return reduce(Tensor.add_, parts)
        matrix = self.entries.matrix(0)
        losses, sizes = _divergence(matrix, left, right, loss, self.squared_norm)
        if self.dtype == torch.float32 and (losses < _RESOLVED * sizes).any():
            wide = (matrix.double(), left.double(), right.double())
            losses, _ = _divergence(*wide, loss, self.squared_norm)
        return losses.clamp(min=0)


class StoredOperand(Incomplete, SparseOperand):
    """Only the stored entries are observed."""

    @cached_property
    def observed_share(self) -> float:
        return len(self.entries.values) / math.prod(self.shape)

    @cached_property
    def _ones(self) -> Entries:
        return Entries(self.entries.indices, torch.ones_like(self.entries.values), self.shape)

    @cached_property
    def seen(self) -> list[Tensor]:
        return [count > 0 for count in _slice_counts(self.entries)]

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return _mttkrps(self._ones, factors, schedule)

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        raise ValueError(NO_TUCKER)

    def residual_chain(self, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
        model = torch.cat([weights.new_empty(0), *self.entries.cp_at(weights, factors)])
        residuals = Entries(self.entries.indices, self.entries.values - model, self.shape)
        return residuals.ttm_chain([factor.double() for factor in factors])

    def _mark_missing(self, first: int, rows: Tensor) -> None:
        rows.fill_(math.nan)

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        return _squares(self.entries.cp_at(weights, factors), self.entries.values)

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        return self.entries.slice_sums(scales, factors, mode)[:3]


class SparseMaskedOperand(Incomplete, SparseOperand):
    """Absent cells are zeros, except for the missing ones at the indices `holes`."""

    holes: Entries

    def __init__(self, entries: Entries, holes: Tensor) -> None:
        super().__init__(entries)
        self.holes = Entries(holes, holes.new_ones(holes.shape[1], dtype=self.dtype), self.shape)
        self.observed_share = 1 - holes.shape[1] / math.prod(self.shape)

    @cached_property
    def seen(self) -> list[Tensor]:
        cells = math.prod(self.shape)
        return [count < float(cells // len(count)) for count in _slice_counts(self.holes)]

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        for mode in schedule:  # in float64, since it is a difference
            wide = [factor.double() for factor in factors]
            sums = [factor.sum(2, keepdim=True) for m, factor in enumerate(wide) if m != mode]
            yield reduce(Tensor.mul, sums) - self.holes.mttkrp_of_models(wide, mode)

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        values = torch.cat([*self.holes.tucker_at(core, factors)]).to(self.dtype)
        return SparseOperand(self.entries, Entries(self.holes.indices, values, self.shape))

    def _mark_missing(self, first: int, rows: Tensor) -> None:
        self.holes.matrix(0).write_rows(first, rows)
        rows.masked_fill_(rows > 0, math.nan)

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        hidden = _squares(self.holes.cp_at(weights, factors))
        return max(super().squared_residual(weights, factors) - hidden, 0)

    def tucker_residual(self, core: Tensor, factors: Matrices) -> float:
        hidden = _squares(self.holes.tucker_at(core, factors))
        return max(super().tucker_residual(core, factors) - hidden, 0)

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        sums = super().slice_sums(scales, factors, mode)
        hidden = self.holes.slice_sums(scales, factors, mode)
        sums[0], sums[2] = (sums[0] - hidden[3]).clamp_(min=0), sums[2] - hidden[2]
        return sums

    def taken(self, mode: int, slices: Tensor, size: int) -> "SparseMaskedOperand":
        entries, holes = (part.taken(mode, slices, size) for part in (self.entries, self.holes))
        return SparseMaskedOperand(entries, holes.indices)


def _slice_counts(entries: Entries) -> list[Tensor]:
    pairs = zip(entries.indices, entries.shape, strict=True)
    return [places.bincount(minlength=size).double() for places, size in pairs]
