"""A dense tensor with missing cells. It is never copied whole, except to be filled."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from warpfit.data.dense import DenseOperand
from warpfit.data.operand import Missing, Operand
from warpfit.ops.multilinear import Matrices
from warpfit.ops.reconstruct import tucker_halves
from warpfit.ops.tiling import around
from warpfit.ops.ttm import ttm
from warpfit.runtime.precision import Precision
from warpfit.runtime.slabs import slabs

Slab = tuple[slice, ...]


def slab_cells(x: Tensor) -> int:
    """Enough to keep a card busy, but a small share of the tensor. On a CPU they stay cached."""
    return 1 << 20 if x.is_cpu else min(max(x.numel() // 12, 1 << 21), 1 << 25)


class MaskedOperand(DenseOperand):
    """An `Operand`, and its own `Missing`. Cells are missing where `mask` is False, or else NaN.

    Each pass copies a slab at a time, with zeros in the missing cells, for the dense kernels.
    """

    def __init__(
        self, x: Tensor, modes: list[int], precision: Precision, peak: float, mask: Tensor | None
    ) -> None:
        super().__init__(x, modes, precision, peak)
        self._mask, self.capturable = mask, False
        self._whole: Tensor | None = None
        count = torch.zeros((), dtype=torch.long, device=x.device)
        seen = [torch.zeros(size, dtype=torch.bool, device=x.device) for size in x.shape]
        for slab in slabs(x.shape, slab_cells(x) // 4):
            observed = self._observed(x.shape, slab)
            count += observed.count_nonzero()
            for axis, part in enumerate(slab):
                seen[axis][part] |= observed.view(around(observed.shape, axis, axis + 1)).any(
                    (0, 2)
                )
        self.observed_share = int(count) / x.numel()
        self.seen = [seen[axis] for axis in self._axes(range(x.ndim))]

    @property
    def missing(self) -> Missing:
        return self

    def _hidden(self) -> tuple[Tensor | None, bool]:
        return self._mask, True

    def _observed(self, view: Sequence[int], slab: Slab) -> Tensor:
        if self._mask is not None:
            return self._mask.view(view)[slab]
        cells = self._x.view(view)[slab]
        return cells == cells

    def _values(self, view: Sequence[int], slab: Slab) -> Tensor:
        cells = self._x.view(view)[slab]
        if self._mask is None:
            return cells.nan_to_num().contiguous()
        return cells.where(self._mask.view(view)[slab], 0).contiguous()

    def _ones(self, view: Sequence[int], slab: Slab) -> Tensor:
        return self._observed(view, slab).to(self.dtype).contiguous()

    def _fibres(self, view: tuple[int, int, int]) -> Iterator[Slab]:
        """Slabs of whole fibres along the middle axis."""
        for before, after in slabs((view[0], view[2]), max(slab_cells(self._x) // view[1], 1)):
            yield before, slice(None), after

    def _pass(
        self,
        cells_of: Callable[[Sequence[int], Slab], Tensor],
        peak: float | None,
        view: tuple[int, int, int],
        matrix: Tensor,
        columns_first: bool = True,
    ) -> Tensor:
        axis = 0 if columns_first else 1
        sizes = [view[0], view[2]]
        out = self._x.new_empty(*sizes[:axis], len(matrix), *sizes[axis:])
        for slab in self._fibres(view):
            part = ttm(cells_of(view, slab), matrix, self._precision, columns_first=True, peak=peak)
            out.movedim(axis, 0)[:, slab[0], slab[2]] = part
        return out

    def _contract(self, view: tuple[int, int, int], matrix: Tensor, columns_first: bool) -> Tensor:
        return self._pass(self._values, self._peak, view, matrix, columns_first)

    def counted(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._mttkrps(partial(self._pass, self._ones, 1.0), factors, schedule)

    def workspace(self, columns: int, schedule: Sequence[int]) -> int:
        slab = min(slab_cells(self._x), self._x.numel()) * self.dtype.itemsize
        return super().workspace(columns, schedule) + slab

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        slab = min(slab_cells(self._x), self._x.numel()) * 3 * self.dtype.itemsize
        return super().chain_workspace(ranks) + self._x.nbytes + slab

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        axis = self._modes.index(mode)
        view = around(self._x.shape, axis, axis + 1)
        parts = (self._gram(self._values(view, slab), basis) for slab in self._fibres(view))
        return sum(parts, next(parts))

    def filled(self, core: Tensor, factors: Matrices) -> Operand:
        x, stored = self._x, [factors[mode] for mode in self._modes]
        if self._whole is None:
            self._whole = torch.empty_like(x)
        halves = tucker_halves(core.permute(self._modes), stored, x.shape, slab_cells(x))
        for part, left, right in halves:
            model = (left.T @ right).to(self.dtype).view(x[part].shape)
            torch.where(self._observed(x.shape, (part,)), x[part], model, out=self._whole[part])
        return DenseOperand(self._whole, self._modes, self._precision)
