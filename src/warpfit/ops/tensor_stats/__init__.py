"""What a solver must know of dense data before it starts, in one pass."""

from typing import NamedTuple

from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.tensor_stats import reference


class TensorStats(NamedTuple):
    """Of the cells that are True in the mask. The numbers leave out NaN."""

    peak: float
    squared_norm: float  # summed in float64
    has_nan: bool
    least: float


def tensor_stats(x: Tensor, mask: Tensor | None) -> TensorStats:
    """For contiguous tensors of one shape. It waits for the device."""
    flat = x.view(-1), mask if mask is None else mask.view(-1)
    if (spec := spec_for("tensor_stats", x)) is None:
        parts = reference.tensor_stats(*flat)
    else:
        from warpfit.ops.tensor_stats import gpu

        parts = gpu.tensor_stats(*flat, spec)
    peaks, squares, nans, lows = parts.numpy(force=True).T
    return TensorStats(
        float(peaks.max()), sum(squares.tolist()), bool(nans.any()), float(lows.min())
    )
