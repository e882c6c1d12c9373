"""Centring and scaling of each slice along a mode."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import times_power_of_two
from warpfit.data.inputs.shards import Shards
from warpfit.data.operands.cells import Cells, Slab
from warpfit.ops.observed import Observed, slab_cells
from warpfit.runtime.slabs import slabs

_ROUNDINGS = 4  # a slice that varies by fewer is constant


def _part(values: Tensor, slab: tuple[slice, ...]) -> Tensor:
    """Of an array that broadcasts against the data."""
    return values[
        *(cut if size > 1 else slice(None) for cut, size in zip(slab, values.shape, strict=True))
    ]


def _sums(cells: Cells, axis: int, power: int, exponent: int) -> Tensor:
    """Over each slice's observed cells: of (x / 2**exponent)**power, and of 1."""
    shape = [size if a == axis else 1 for a, size in enumerate(cells.shape)]
    both = torch.zeros(2, *shape, dtype=torch.float64, device=cells.device)
    others = [a for a in range(len(shape)) if a != axis]
    for window, x, mask in cells:
        sums, counts = (_part(total, window) for total in both)
        for piece in slabs(x.shape, slab_cells(x) // 4):
            known = Observed(mask).where(x, piece)
            terms = times_power_of_two(x[piece].where(known, 0).double(), -exponent)
            _part(sums, piece).add_(terms.pow_(power).sum(others, keepdim=True))
            _part(counts, piece).add_(known.sum(others, keepdim=True))
    return both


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

    def apply(self, cells: Cells, modes: list[int], peak: float, shards: Shards) -> None:
        """`modes` are those of the axes of `cells`, and `peak` is their largest magnitude."""
        exponent, axes = math.frexp(peak)[1], np.argsort(modes)
        noise: Tensor | float = 0

        def means(mode: int, power: int) -> Tensor:
            """They are 0 where a slice has no observed cell."""
            both = _sums(cells, axis := modes.index(mode), power, exponent)
            joined = mode == shards.mode
            sums, counts = shards.whole(both, mode, 1 + axis) if joined else shards.all_reduce(both)
            return sums / counts.clamp(min=1)

        def learnt(values: Tensor) -> np.ndarray:
            return np.ldexp(values.numpy(force=True), exponent).transpose(axes).copy()

        def edit(operation: Callable[[Tensor, Tensor], object], values: np.ndarray) -> None:
            placed = torch.tensor(values, device=cells.device)
            if shards.mode is not None and values.shape[shards.mode] > 1:
                placed = shards.own(placed, shards.mode, shards.mode)

            def change(slab: Slab) -> None:
                own = _part(placed.permute(modes), slab.window)
                for piece in slabs(slab.x.shape, slab_cells(slab.x) // 4):
                    operation(slab.x[piece], _part(own, piece))

            cells.edit(change)

        if self.center is None and self.center_mode is not None:
            self.center = learnt(centres := means(self.center_mode, 1))
            if self.center_mode == self.scale_mode:
                noise = _ROUNDINGS * torch.finfo(cells.dtype).eps * centres.abs()
        if self.center is not None:
            edit(Tensor.sub_, self.center)
        if self.scale is None and self.scale_mode is not None:
            spreads = means(self.scale_mode, 2).sqrt_()
            # A constant slice takes the data's size as its scale, so its rounding stays small.
            self.scale = learnt(spreads.where(spreads > noise, 1))
        if self.scale is not None:
            edit(Tensor.div_, self.scale)
