"""What a solver must know of dense data before it starts, in one pass."""

from typing import NamedTuple

from torch import Tensor

from warpfit.ops.survey import reference
from warpfit.runtime.device import card_for


class Survey(NamedTuple):
    """Of the cells that are True in the mask. The numbers leave out NaN."""

    peak: float
    squared_norm: float  # summed in float64
    has_nan: bool
    least: float


def survey(x: Tensor, mask: Tensor | None) -> Survey:
    """For contiguous tensors of one shape. It waits for the device."""
    flat = x.view(-1), mask if mask is None else mask.view(-1)
    if (card := card_for(x)) is None:
        parts = reference.survey(*flat)
    else:
        from warpfit.ops.survey import gpu

        parts = gpu.survey(*flat, card)
    peaks, squares, nans, lows = parts.numpy(force=True).T
    return Survey(float(peaks.max()), sum(squares.tolist()), bool(nans.any()), float(lows.min()))
