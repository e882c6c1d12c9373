"""Coordinates in which distances neither cancel nor overflow."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from warpfit.ops.distances import prepare
from warpfit.ops.distances.points import Points
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import empty, require
from warpfit.runtime.precision import Precision

_SURVEYED_ROWS = 256
_WIDEST_EXPONENT = {torch.float32: 120, torch.float64: 480}  # squares must fit a float64


@dataclass(frozen=True)
class Frame:
    """A row x stands at (x − origin) · scale, with zeros after it up to a multiple of 16 bytes."""

    origin: Tensor
    scale: float  # a power of two

    @classmethod
    def around(cls, x: Tensor, *, shift: bool = True) -> Self:
        """With `x` between −1 and 1. The origin is a median, which an outlier cannot drag away."""
        origin = x[:: ceil_div(len(x), _SURVEYED_ROWS)].median(0).values * shift
        reach = torch.maximum(x.amax(0) - origin, origin - x.amin(0)).max()
        peak = float(reach) or float(origin.abs().max())
        exponent = math.frexp(peak)[1]
        if math.isinf(peak) or abs(exponent) > _WIDEST_EXPONENT[x.dtype]:
            raise ValueError(f"X spans {peak:.3g}, too extreme for its squares. Rescale it")
        return cls(origin, 2.0**-exponent)

    def enter(self, x: Tensor) -> Tensor:
        features, vector = len(self.origin), 16 // self.origin.itemsize
        inside = empty((len(x), vector * ceil_div(features, vector)), self.origin)
        torch.sub(x, self.origin, out=inside[:, :features])
        inside[:, features:] = 0
        return inside.mul_(self.scale)

    def leave(self, inside: Tensor) -> Tensor:
        return inside[:, : len(self.origin)] / self.scale + self.origin

    def points(self, x: Tensor, precision: Precision) -> Points:
        copies = 2 if is_gpu(x.device) and self.origin.itemsize == 4 else 1
        require(copies * x.numel() * self.origin.itemsize, x.device, "Use fewer samples at once")
        points = prepare(self.enter(x), precision)
        if not (4 * points.norms.max()).isfinite():
            raise ValueError("distances overflow. Scale X as the model's centres are scaled")
        return points
