"""A dense tensor with missing cells. It is never copied whole, except to be filled."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warpfit.data.dense import DenseOperand
from warpfit.data.operand import Counting, Missing, Operand
from warpfit.ops.multilinear import Matrices
from warpfit.ops.observed import Observed, slab_cells
from warpfit.ops.reconstruct import fill_missing
from warpfit.runtime.precision import Precision


class MaskedOperand(DenseOperand, Counting):
    """An `Operand`, and its own `Missing`. Cells are missing where `mask` is False, or else NaN."""

    _observed: Observed

    def __init__(
        self,
        x: Tensor,
        modes: list[int],
        precision: Precision,
        peak: float | None,
        mask: Tensor | None,
    ) -> None:
        super().__init__(x, modes, precision, peak)
        self._observed, self.capturable = Observed(mask), False
        self._whole: Tensor | None = None

    @property
    def missing(self) -> Missing:
        return self

    def counted(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._mttkrps(factors, schedule, 1.0, self._observed._replace(ones=True))

    @property
    def _slab_bytes(self) -> int:
        return min(slab_cells(self._x), self._x.numel()) * (self.dtype.itemsize + 1)

    def workspace(self, columns: int, schedule: Sequence[int]) -> int:
        return super().workspace(columns, schedule) + self._slab_bytes

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        return super().chain_workspace(ranks) + self._x.nbytes + 3 * self._slab_bytes

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        if any(matrix is not None for matrix in matrices):
            return super().ttm_chain(matrices)
        cells = self._x.where(self._observed.where(self._x, (slice(None),)), 0)
        return cells.permute(self._axes(range(cells.ndim)))

    def _slabs_along(self, mode: int) -> Iterator[Tensor]:
        return (cells for _, _, cells in self._observed.slabs(self._around(self._x, mode)))

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        parts = (self._gram(cells, basis) for cells in self._slabs_along(mode))
        return sum(parts, next(parts))

    def slice_squares(self, mode: int) -> Tensor:
        norms = (torch.linalg.vector_norm(cells, dim=(0, 2)) for cells in self._slabs_along(mode))
        parts = (norm.double().square() for norm in norms)
        return sum(parts, next(parts))

    def filled(self, core: Tensor, factors: Matrices) -> Operand:
        if self._whole is None:
            self._whole = torch.empty_like(self._x)
        model = core.permute(self.modes), [factors[mode] for mode in self.modes]
        cells = fill_missing(self._x, self._observed, *model, self._whole)
        return DenseOperand(cells, self.modes, self.precision)
