"""A dense tensor with missing cells. It is copied whole only to be filled, or to take NaN."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.incomplete import Incomplete
from warpfit.ops.dispatch import spec_for, spec_on
from warpfit.ops.multilinear import Matrices
from warpfit.ops.observed import Observed, slab_cells
from warpfit.ops.residual import tucker_residual
from warpfit.ops.row_grams import config, row_grams
from warpfit.ops.row_grams.marks import Marks, constant_axes, marks_of
from warpfit.runtime.precision import Precision

_CELLS_A_MARK = 16  # on a CPU, BLAS multiplies so many in the time that a marked cell takes


def _gram(factor: Tensor) -> Tensor:
    return (wide := factor.double()) @ wide.mT


class MaskedOperand(Incomplete, DenseOperand):
    """Cells are missing where `mask` is False, or else NaN."""

    _observed: Observed
    may_copy = True

    def __init__(
        self,
        x: Tensor,
        modes: list[int],
        precision: Precision,
        peak: float | None,
        mask: Tensor | None,
    ) -> None:
        super().__init__(x, modes, precision, peak)
        self._observed = Observed(mask)
        self._whole: Tensor | None = None

    @classmethod
    def within(cls, data: DenseOperand, mask: Tensor) -> "MaskedOperand":
        """The same data, with more cells missing. The axes of `mask` are the data's `modes`."""
        if data._observed is not None:
            mask &= data._observed.where(data._x, (slice(None),))
        return cls(data._x, data.modes, data.precision, data._peak, mask)

    def in_float32(self) -> "MaskedOperand":
        return MaskedOperand(
            self._x.float(), self.modes, "highest", self._peak, self._observed.mask
        )

    def taken(self, mode: int, slices: Tensor, size: int) -> "MaskedOperand":
        if (mask := self._observed.mask) is not None:
            mask = self._padded(mask.view(self._x.shape), mode, slices, size)
        cells = super().taken(mode, slices, size)._x
        return MaskedOperand(cells, self.modes, self.precision, self._peak, mask)

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._mttkrps(factors, schedule, 1.0, self._observed._replace(ones=True))

    @cached_property
    def _constant_axes(self) -> list[int]:
        return constant_axes(self._x, self._observed)

    @cached_property
    def marks(self) -> list[Marks]:
        """For each mode."""
        axes = self._axes(range(len(self.shape)))
        found = (marks_of(self._x, self._observed, axis, self._constant_axes) for axis in axes)
        return [marks._replace(modes=[self.modes[a] for a in marks.modes]) for marks in found]

    @property
    def _goes_by_marks(self) -> bool:
        if self.device.type != "cpu":
            has_kernel = spec_on("row_grams", self.device) is not None
            return has_kernel and config.applies(self.shape)
        repeats = math.prod(self._x.shape[axis] for axis in self._constant_axes)
        return _CELLS_A_MARK * min(self.observed_share, 1 - self.observed_share) <= repeats

    def row_grams(
        self, factors: Sequence[Tensor], schedule: Sequence[int], grams: Tensor | None = None
    ) -> Iterator[Tensor]:
        if not self._goes_by_marks:
            yield from super().row_grams(factors, schedule)
            return
        for mode in schedule:
            known = torch.stack([*map(_gram, factors)]) if grams is None else grams
            yield row_grams(self.marks[mode], factors, known, mode)

    def row_grams_workspace(self, models: int, rank: int, schedule: Sequence[int]) -> int:
        if (spec := spec_on("row_grams", self.device)) is not None and self._goes_by_marks:
            return config.workspace(self.shape, models, rank, spec)
        return super().row_grams_workspace(models, rank, schedule)

    @property
    def _slab_bytes(self) -> int:
        return min(slab_cells(self._x), self._x.numel()) * (self.dtype.itemsize + 1)

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        return super().mttkrp_workspace(columns, schedule) + self._slab_bytes

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        return super().chain_workspace(ranks) + self._x.nbytes + 3 * self._slab_bytes

    @cached_property
    def _for_quotients(self) -> tuple[Tensor, Observed]:
        """Their kernel reads no mask, only NaN. So it gets a copy, if there is ample room."""
        x, mask = self._x, self._observed.mask
        is_wanted = self.may_copy and spec_for("beta_divergence", x) is not None
        if mask is None or not (is_wanted and self.budget.make_room(2 * x.nbytes)):
            return x, self._observed
        return x.where(mask.view(x.shape), math.nan), Observed(None)

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        chain = super().ttm_chain(matrices)
        if any(matrix is not None for matrix in matrices):
            return chain
        return chain.where(self.observed_cells(), 0)

    def observed_cells(self) -> Tensor:
        known = self._observed.where(self._x, (slice(None),))
        return known.permute(self._axes(range(known.ndim)))

    def _slabs_along(self, mode: int) -> Iterator[Tensor]:
        return (cells for _, _, cells in self._observed.slabs(self._around(self._x, mode)))

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        parts = (self._gram(cells, basis) for cells in self._slabs_along(mode))
        return sum(parts, next(parts))

    def slice_squares(self, mode: int) -> Tensor:
        norms = (torch.linalg.vector_norm(cells, dim=(0, 2)) for cells in self._slabs_along(mode))
        parts = (norm.double().square() for norm in norms)
        return sum(parts, next(parts))

    def refilled(self, core: Tensor, factors: Matrices) -> tuple[DenseOperand, Tensor]:
        """`filled`, which always uses the same memory, and `tucker_residual` from the same pass."""
        if self._whole is None:
            self._whole = torch.empty_like(self._x)
        model = core.permute(self.modes), [factors[mode] for mode in self.modes]
        residual = tucker_residual(self._x, *model, self._observed, self._whole)
        return DenseOperand(self._whole, self.modes, self.precision), residual

    def filled(self, core: Tensor, factors: Matrices) -> DenseOperand:
        return self.refilled(core, factors)[0]
