"""A fitted network's outputs, straight from its arrays.

Nothing here wakes PyTorch's threads, which would then spin on the cores that NumPy's BLAS needs.
"""

from collections.abc import Sequence

import numpy as np

from warpfit.ops.csr import Csr
from warpfit.ops.layers.cpu.units import ACTIVATE

_ROWS_AT_ONCE = 1024  # enough for BLAS, and few enough that their units stay in the cache
_CELLS_AT_ONCE = 1 << 23  # of a wide layer's inputs or outputs
_LARGEST = float(np.finfo(np.float32).max)


def _sparse_product(x: Csr, rows: slice, weights: np.ndarray) -> np.ndarray:
    from warpfit.ops.layers.cpu.loops import multiply

    pointers, values = x.pointers.numpy(), x.values.numpy()
    starts, stops = pointers[:-1][rows], pointers[1:][rows]
    out = np.empty((len(starts), weights.shape[1]), values.dtype)
    multiply(starts, stops, x.columns.numpy(), values, weights, out)
    return out


def _is_within(x: Csr, width: int) -> bool:
    """Whether the loop, which checks no index, may read `x` and so many rows of weights."""
    pointers, columns = x.pointers.numpy(), x.columns.numpy()
    if (pointers[0], pointers[-1]) != (0, len(columns)) or (pointers[1:] < pointers[:-1]).any():
        return False
    return bool(columns.min(initial=0) >= 0 and columns.max(initial=0) < width)


def _is_moderate(values: np.ndarray) -> bool:
    return bool(np.vdot(values, values) < _LARGEST)


@np.errstate(all="ignore")
def forward(
    x: np.ndarray | Csr,
    weights: Sequence[np.ndarray],
    biases: Sequence[np.ndarray],
    activations: Sequence[str],
    dtype: np.dtype,
) -> np.ndarray | None:
    """Computed in `dtype`. None if `x` is malformed, or if values on the way are huge or NaN.

    NaN and infinity in `x` show in the first layer's scores, which spares a pass over it.
    """
    dense = isinstance(x, np.ndarray)
    if isinstance(x, Csr) and not _is_within(x, len(weights[0])):
        return None
    # A sparse product reads only some rows of its weights, so those are not converted.
    weights = [np.asarray(w, dtype) if dense or i else w for i, w in enumerate(weights)]
    widest = max(*map(len, biases), x.shape[1] * dense)
    step = min(_CELLS_AT_ONCE // widest + 1, _ROWS_AT_ONCE)
    result = np.empty((x.shape[0], len(biases[-1])), dtype)
    for first in range(0, len(result), step):
        rows = slice(first, first + step)
        if isinstance(x, np.ndarray):
            units = np.ascontiguousarray(x[rows], dtype) @ weights[0]
        else:
            units = _sparse_product(x, rows, weights[0])
        if not _is_moderate(units):
            return None
        for i, (bias, activation) in enumerate(zip(biases, activations, strict=True)):
            units = units @ weights[i] if i else units
            units += bias
            ACTIVATE[activation](units)
        result[rows] = units
    return result if _is_moderate(result) else None
