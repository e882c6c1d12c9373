"""Centring and scaling of each slice along a mode."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import times_power_of_two
from warpfit.data.inputs.shards import Shards
from warpfit.data.operands.cells import Cells, Slab
from warpfit.ops.observed import Observed, slab_cells
from warpfit.runtime.slabs import slabs

_ROUNDINGS = 4  # a slice that varies by fewer is constant
_LONG_SUM = 1e-7  # the most that rounding takes from a float64 sum of a billion cells


def _part(values: Tensor, slab: tuple[slice, ...]) -> Tensor:
    """Of an array that broadcasts against the data."""
    return values[
        *(cut if size > 1 else slice(None) for cut, size in zip(slab, values.shape, strict=True))
    ]


class Standardisable(Protocol):
    """One process's data. Centres and scales are float64, and broadcast against it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def sums(self, mode: int, power: int, exponent: int) -> Tensor:
        """`(2, size)`. Over each slice's observed cells: of (x / 2**exponent)**power, and of 1."""

    def subtract(self, centres: Tensor) -> None: ...

    def divide(self, scales: Tensor) -> None: ...


class StandardCells(Standardisable):
    """`modes` are those of the axes of `cells`."""

    def __init__(self, cells: Cells, modes: list[int]) -> None:
        self._cells, self._modes, self.dtype, self.device = cells, modes, cells.dtype, cells.device
        self.shape = tuple(cells.shape[axis] for axis in np.argsort(modes))

    def sums(self, mode: int, power: int, exponent: int) -> Tensor:
        axis = self._modes.index(mode)
        shape = [size if a == axis else 1 for a, size in enumerate(self._cells.shape)]
        both = torch.zeros(2, *shape, dtype=torch.float64, device=self.device)
        others = [a for a in range(len(shape)) if a != axis]
        for window, x, mask in self._cells:
            sums, counts = (_part(total, window) for total in both)
            for piece in slabs(x.shape, slab_cells(x) // 4):
                known = Observed(mask).where(x, piece)
                terms = times_power_of_two(x[piece].where(known, 0).double(), -exponent)
                _part(sums, piece).add_(terms.pow_(power).sum(others, keepdim=True))
                _part(counts, piece).add_(known.sum(others, keepdim=True))
        return both.view(2, -1)

    def _edit(self, operation: Callable[[Tensor, Tensor], object], values: Tensor) -> None:
        stored = values.permute(self._modes)

        def change(slab: Slab) -> None:
            own = _part(stored, slab.window)
            for piece in slabs(slab.x.shape, slab_cells(slab.x) // 4):
                operation(slab.x[piece], _part(own, piece))

        self._cells.edit(change)

    def subtract(self, centres: Tensor) -> None:
        self._edit(Tensor.sub_, centres)

    def divide(self, scales: Tensor) -> None:
        self._edit(Tensor.div_, scales)


@dataclass
class Standardisation:
    """`center` and `scale` are float64, and broadcast against the data. `apply` learns them."""

    center_mode: int | None
    scale_mode: int | None
    center: np.ndarray | None = None
    scale: np.ndarray | None = None

    def __bool__(self) -> bool:
        return any(part is not None for part in vars(self).values())

    @property
    def is_known(self) -> bool:
        """Whether it has nothing to learn from the data."""
        return self.center_mode is None and self.scale_mode is None

    @classmethod
    def for_new_slices(cls, center: np.ndarray | None, scale: np.ndarray | None, mode: int) -> Self:
        """New genes get their own means; new samples, those of the fit."""
        standard = cls(None, None, center, scale)
        if center is not None and center.shape[mode] > 1:
            standard.center_mode, standard.center = mode, None
        if scale is not None and scale.shape[mode] > 1:
            standard.scale_mode, standard.scale = mode, None
        return standard

    def apply(self, data: Standardisable, peak: float, shards: Shards) -> None:
        """`peak` is the data's largest magnitude."""
        exponent = math.frexp(peak)[1]
        levels: Tensor | None = None  # the size of the centre of each slice that is scaled

        def means(mode: int, power: int) -> Tensor:
            """They are 0 where a slice has no observed cell."""
            both, joined = data.sums(mode, power, exponent), mode == shards.mode
            sums, counts = shards.whole(both, mode) if joined else shards.all_reduce(both)
            shape = [-1 if m == mode else 1 for m in range(len(data.shape))]
            return (sums / counts.clamp(min=1)).view(shape)

        def learnt(values: Tensor) -> np.ndarray:
            return np.ldexp(values.numpy(force=True), exponent)

        def own(values: np.ndarray) -> Tensor:
            placed, cut = torch.tensor(values, device=data.device), shards.mode
            return placed if cut is None or values.shape[cut] == 1 else shards.own(placed, cut, cut)

        if self.center is None and self.center_mode is not None:
            self.center = learnt(centres := means(self.center_mode, 1))
            levels = centres.abs() if self.center_mode == self.scale_mode else None
        if self.center is not None:
            data.subtract(own(self.center))
        if self.scale is None and self.scale_mode is not None:
            spreads = means(self.scale_mode, 2).clamp_(min=0).sqrt_()
            levels = torch.zeros_like(spreads) if levels is None else levels
            noise = _ROUNDINGS * torch.finfo(data.dtype).eps * levels
            if shards.group.any(bool(((noise < spreads) & (spreads < _LONG_SUM * levels)).any())):
                noise += 2 * means(self.scale_mode, 1).abs()  # what the centre is off by
            # A constant slice takes the data's size as its scale, so its rounding stays small.
            self.scale = learnt(spreads.where(spreads > noise, 1))
        if self.scale is not None:
            data.divide(own(self.scale))
