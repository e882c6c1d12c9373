"""Which integer data float32 would not keep apart."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from warpfit.data.inputs.arrays import float_type, memory_order, transposed
from warpfit.runtime.slabs import slabs

# The magnitudes up to which it does: as they are; in a fitted sum of products, where rounding
# stays far below 1; and in their squares.
EXACT, IN_SUMS, IN_SQUARES = 1 << 24, 1 << 16, 1 << 12
_CELLS_AT_ONCE = 1 << 22


def _on_host(array: Any) -> np.ndarray:
    return array.numpy(force=True) if isinstance(array, Tensor) else np.asarray(array)


def has_integers_beyond(limit: int, values: Any, observed: Any = None) -> bool:
    """Among the observed cells of an array, which may be on a GPU or a disk."""
    is_narrow = 256**values.dtype.itemsize <= limit
    if float_type(values) is not None or is_narrow or not math.prod(values.shape):
        return False
    axes = memory_order(values)
    values, observed = (a if a is None else transposed(a, axes) for a in (values, observed))
    for slab in slabs(values.shape, _CELLS_AT_ONCE):
        piece = values[slab]
        if observed is not None or not (isinstance(piece, Tensor) and piece.dtype.is_signed):
            piece = _on_host(piece)  # PyTorch has no extremes of unsigned types
        if observed is not None:
            piece = piece * _on_host(observed[slab])
        if max(int(piece.max()), -int(piece.min())) > limit:
            return True
    return False
