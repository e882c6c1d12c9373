"""Centring and scaling of each slice along a mode."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operand import times_power_of_two
from warpfit.ops.observed import Observed, slab_cells
from warpfit.runtime.slabs import slabs

_ROUNDINGS = 4  # a slice that varies by fewer is constant


def _part(values: Tensor, slab: tuple[slice, ...]) -> Tensor:
    """Of an array that broadcasts against the data."""
    return values[
        *(cut if size > 1 else slice(None) for cut, size in zip(slab, values.shape, strict=True))
    ]


def _mean(x: Tensor, mask: Tensor | None, axis: int, power: int, exponent: int) -> Tensor:
    """Over each slice's observed cells, of (x / 2**exponent)**power. It is 0 if there are none."""
    shape = [size if a == axis else 1 for a, size in enumerate(x.shape)]
    sums, counts = x.new_zeros(2, *shape, dtype=torch.float64)
    others = [a for a in range(x.ndim) if a != axis]
    for slab in slabs(x.shape, slab_cells(x) // 4):
        known = Observed(mask).where(x, slab)
        cells = times_power_of_two(x[slab].where(known, 0).double(), -exponent)
        _part(sums, slab).add_(cells.pow_(power).sum(others, keepdim=True))
        _part(counts, slab).add_(known.sum(others, keepdim=True))
    return sums / counts.clamp(min=1)


@dataclass
class Standard:
    """`center` and `scale` are float64, and broadcast against the data. `apply` learns them."""

    center_mode: int | None
    scale_mode: int | None
    center: np.ndarray | None = None
    scale: np.ndarray | None = None

    def __bool__(self) -> bool:
        return any(part is not None for part in vars(self).values())

    @classmethod
    def for_new_slices(cls, center: np.ndarray | None, scale: np.ndarray | None, mode: int) -> Self:
        """New genes get their own means; new samples, those of the fit."""
        standard = cls(None, None, center, scale)
        if center is not None and center.shape[mode] > 1:
            standard.center_mode, standard.center = mode, None
        if scale is not None and scale.shape[mode] > 1:
            standard.scale_mode, standard.scale = mode, None
        return standard

    def apply(self, x: Tensor, mask: Tensor | None, modes: list[int], peak: float) -> None:
        """In place. `modes` are those of the axes of `x`, and `peak` is its largest magnitude."""
        exponent, axes, noise = math.frexp(peak)[1], np.argsort(modes), x.new_zeros(())

        def learnt(values: Tensor) -> np.ndarray:
            return np.ldexp(values.numpy(force=True), exponent).transpose(axes).copy()

        def pieces(values: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
            placed = torch.tensor(values, device=x.device).permute(modes)
            return ((x[slab], _part(placed, slab)) for slab in slabs(x.shape, slab_cells(x) // 4))

        if self.center is None and self.center_mode is not None:
            means = _mean(x, mask, modes.index(self.center_mode), 1, exponent)
            self.center = learnt(means)
            if self.center_mode == self.scale_mode:
                noise = _ROUNDINGS * torch.finfo(x.dtype).eps * means.abs()
        if self.center is not None:
            for cells, center in pieces(self.center):
                cells.sub_(center)
        if self.scale is None and self.scale_mode is not None:
            spreads = _mean(x, mask, modes.index(self.scale_mode), 2, exponent).sqrt_()
            # A constant slice takes the data's size as its scale, so its rounding stays small.
            self.scale = learnt(spreads.where(spreads > noise, 1))
        if self.scale is not None:
            for cells, scale in pieces(self.scale):
                cells.div_(scale)
