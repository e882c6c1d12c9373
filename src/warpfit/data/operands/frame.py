"""Coordinates in which distances neither cancel nor overflow."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.data.operands.columns import Columns
from warpfit.ops.distances import prepare
from warpfit.ops.distances.points import Points
from warpfit.ops.shift import extremes, medians, shifted
from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cpu.views import library_and_views
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision

_SURVEYED_ROWS, _SPARSE_SURVEY = 256, 9
_HARMLESS_OFFSET = 100  # times the spread, in float64
_MOST_FILLED = 64  # entries that a shift may add to a sparse row, beyond as many as it has
_WIDEST_EXPONENT = {torch.float32: 120, torch.float64: 480}  # squares must fit a float64


def _scale_for(reach: float, origin: Tensor) -> float:
    peak = reach or float(origin.abs().max())
    exponent = math.frexp(peak)[1]
    if math.isinf(peak) or abs(exponent) > _WIDEST_EXPONENT[origin.dtype]:
        raise ValueError(f"X spans {peak:.3g}, too extreme for its squares. Rescale it")
    return 2.0**-exponent


@dataclass(frozen=True)
class Frame:
    """A row x stands at (x − origin) · scale, with zeros after it up to a multiple of 16 bytes."""

    origin: Tensor
    scale: float  # a power of two

    @staticmethod
    def around(x: Rows, *, shift: bool = True, like: Rows | None = None) -> "Frame":
        """With `x` between −1 and 1. The origin is a median, which an outlier cannot drag away.

        Sparse rows can enter only if `x` is sparse, or the samples that it is to be `like`.
        """
        if isinstance(x, SparseRows):
            return sparse_frame(x, shift)
        if isinstance(like, SparseRows):
            return sparse_frame(x, shift, _MOST_FILLED + len(like.values) // len(like))
        survey = x[:: ceil_div(len(x), _SURVEYED_ROWS)]
        origin = medians(survey) if shift else torch.zeros_like(x[0])
        _, (ends, middle) = library_and_views(extremes(x), origin)
        with np.errstate(over="ignore"):
            return Frame(origin, _scale_for(float(abs(ends - middle).max()), origin))

    @property
    def width(self) -> int:
        return len(self.origin) + -len(self.origin) % (16 // self.origin.itemsize)

    def enter(self, x: Any) -> Any:
        return shifted(x, self.origin, self.scale, self.width)

    def leave(self, inside: Tensor, dtype: torch.dtype) -> Tensor:
        """Dense rows in the data's own coordinates, on the host."""
        return (inside[:, : len(self.origin)] / self.scale + self.origin).to("cpu", dtype)

    @property
    def _padded_origin(self) -> Tensor:
        return pad(self.origin, (0, self.width - len(self.origin)))

    def rounded(self, inside: Tensor, dtype: torch.dtype) -> Tensor:
        """Dense rows as they would be if they left in `dtype`, and entered again."""
        origin = self._padded_origin
        return ((inside / self.scale + origin).to(dtype) - origin) * self.scale

    def dots_with_origin(self, inside: Rows) -> Tensor:
        """(x − origin) · origin of each row, in float64."""
        return (inside.to(torch.float64) @ self._padded_origin.double()[:, None])[:, 0] / self.scale

    def _bytes_for(self, x: Rows) -> int:
        return len(x) * self.width * (self.origin.itemsize + 4 * is_gpu(x.device))

    def points(self, x: Rows, precision: Precision) -> Points:
        require(self._bytes_for(x), x.device, "Use fewer samples at once")
        points = prepare(self.enter(x), precision)
        if not 4 * float(points.norms.max()) <= torch.finfo(self.origin.dtype).max:
            raise ValueError("distances overflow. Scale X as the model's centres are scaled")
        return points


@dataclass(frozen=True)
class SparseFrame(Frame):
    """It is in float64, has only some `columns`, and shifts few of them."""

    columns: Columns

    def enter(self, x: Any) -> Any:
        x = self.columns.narrow(x).to(torch.float64)
        if isinstance(x, Tensor):
            return super().enter(x)
        if len(moved := self.origin.nonzero()[:, 0]):
            x = x.plus(-self.origin[moved].expand(len(x), -1), moved)
        return SparseRows(x.pointers, x.columns, x.values * self.scale, (len(x), self.width))

    def leave(self, inside: Tensor, dtype: torch.dtype) -> Tensor:
        return self.columns.widen(super().leave(inside, dtype))

    def _bytes_for(self, x: Rows) -> int:
        if isinstance(x, Tensor):
            return 2 * super()._bytes_for(x)
        return 2 * x.nbytes + 64 * len(x) * int(self.origin.count_nonzero())


def _sparse_origin(x: Rows, most: float) -> Tensor:
    """Zeros, or the median's largest cells if rows are much longer than they are far apart."""
    survey = x[
        torch.arange(0, len(x), ceil_div(len(x), _SPARSE_SURVEY), device=x.device)
    ].to_dense()
    origin, gaps = torch.zeros_like(survey[0]), (survey - survey.roll(1, 0)).norm(dim=1)
    if survey.norm(dim=1).median() > _HARMLESS_OFFSET * gaps.median():
        median = medians(survey)
        largest = median.abs().topk(int(min(most, len(median)))).indices
        origin[largest] = median[largest] * (median[largest].abs() > gaps.median())
    return origin


def sparse_frame(x: Rows, shift: bool = True, most: float = math.inf) -> SparseFrame:
    """It shifts at `most` so many columns. Those of sparse `x` are mostly filled already."""
    x = (columns := Columns.of(x)).narrow(x).to(torch.float64)
    origin = _sparse_origin(x, most) if shift else x.new_tensor(0.0).repeat(x.shape[1])
    if isinstance(x, Tensor):
        offsets = extremes(x) - origin
    elif origin.any() or not len(x.values):
        has_zeros = x.columns.bincount(minlength=len(origin)) < len(x)
        offsets = torch.cat([x.values - origin[x.columns], origin * has_zeros])
    else:
        offsets = torch.stack(x.values.aminmax())
    return SparseFrame(origin, _scale_for(float(offsets.abs_().max()), origin), columns)
