"""The digits of exact sums."""

import math

import torch
from torch import Tensor

from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cpu.views import library_and_views

_SURVEYED_ROWS, _SURVEYED_ENTRIES = 256, 1 << 14
_FRACTION_BITS = 52
_MOST_DIGITS = 16


def _smallest(values: Tensor) -> float:
    """The least magnitude but zero."""
    xp, (cells,) = library_and_views(values)
    return float(xp.where(cells == 0, 1, abs(cells)).min()) if len(cells) else 1.0


def roundings_for(x: Rows, weights: Tensor | None) -> Tensor:
    """For each digit, the number that rounds a term to it, when added and taken away again.

    There are enough for all the bits of the smallest term in a survey, however far below the rest.
    """
    if isinstance(x, SparseRows):
        surveyed = x.values[:: len(x.values) // _SURVEYED_ENTRIES + 1]
    else:
        surveyed = x[:: ceil_div(len(x), _SURVEYED_ROWS)]
    factors = (
        _smallest(surveyed),
        torch.finfo(x.dtype).eps,
        1 if weights is None else _smallest(weights),
    )
    bits = _FRACTION_BITS - 1 - len(x).bit_length()
    count = min(math.ceil(-sum(map(math.log2, factors)) / bits), _MOST_DIGITS)
    roundings = [1.5 * 2.0 ** (_FRACTION_BITS - bits * (digit + 1)) for digit in range(count)]
    return torch.tensor(roundings, dtype=torch.float64, device=x.device)
