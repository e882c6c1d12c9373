"""The digits of exact sums."""

import math

import torch
from torch import Tensor

from warpfit.ops.distances.points import Points
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cpu.views import library_and_views

_SURVEYED_ROWS, _SURVEYED_ENTRIES = 256, 1 << 14
_FRACTION_BITS = 52
_MOST_DIGITS = 16


def _smallest(values: Tensor) -> float:
    """The least magnitude but zero."""
    xp, (cells,) = library_and_views(values)
    return float(xp.where(cells == 0, 1, abs(cells)).min()) if len(cells) else 1.0


def roundings_for(points: Points, weights: Tensor | None) -> Tensor:
    """For each digit, the number that rounds a term to it, when added and taken away again.

    There are enough for all the bits of the shortest row, and of the smallest cell in a survey.
    """
    x = points.values
    if points.is_sparse:
        surveyed = x.values[:: len(x.values) // _SURVEYED_ENTRIES + 1]
    else:
        surveyed = x[:: ceil_div(len(x), _SURVEYED_ROWS)]
    least = min(_smallest(surveyed), math.sqrt(_smallest(points.norms)))
    factors = least, torch.finfo(x.dtype).eps, 1 if weights is None else _smallest(weights)
    bits = _FRACTION_BITS - 1 - len(x).bit_length()
    count = min(math.ceil(-sum(map(math.log2, factors)) / bits), _MOST_DIGITS)
    roundings = [1.5 * 2.0 ** (_FRACTION_BITS - bits * (digit + 1)) for digit in range(count)]
    return torch.tensor(roundings, dtype=torch.float64, device=x.device)
