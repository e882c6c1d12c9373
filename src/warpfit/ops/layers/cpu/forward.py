"""A fitted network's outputs, straight from its arrays."""

from collections.abc import Sequence

import numpy as np

from warpfit.ops.layers.cpu.units import ACTIVATE
from warpfit.ops.sparse_rows import SparseRows

_CELLS_AT_ONCE = 1 << 20  # of a layer's inputs or outputs
_LARGEST = float(np.finfo(np.float32).max)


def _sparse_product(x: SparseRows, weights: np.ndarray) -> np.ndarray:
    from warpfit.ops.layers.cpu.loops import multiply

    pointers, values = x.pointers.numpy(), x.values.numpy()
    out = np.empty((len(x), weights.shape[1]), values.dtype)
    multiply(pointers[:-1], pointers[1:], x.columns.numpy(), values, weights, out)
    return out


def _is_moderate(values: np.ndarray) -> bool:
    return bool(np.vdot(values, values) < _LARGEST)


@np.errstate(all="ignore")
def forward(
    x: np.ndarray | SparseRows,
    weights: Sequence[np.ndarray],
    biases: Sequence[np.ndarray],
    activations: Sequence[str],
    dtype: np.dtype,
) -> np.ndarray | None:
    """Computed in `dtype`. None if the first layer's scores or the outputs are huge or NaN.

    NaN and infinity in `x` show in those scores, which spares a pass over it.
    """
    dense = isinstance(x, np.ndarray)
    # A sparse product reads only some rows of its weights, so those are not converted.
    weights = [np.asarray(w, dtype) if dense or i else w for i, w in enumerate(weights)]
    step = max(_CELLS_AT_ONCE // max(*map(len, biases), x.shape[1] * dense), 1)
    result = np.empty((len(x), len(biases[-1])), dtype)
    for first in range(0, len(x), step):
        block = x[first : first + step]
        if isinstance(block, np.ndarray):
            units = np.ascontiguousarray(block, dtype) @ weights[0]
        else:
            units = _sparse_product(block, weights[0])
        if not _is_moderate(units):
            return None
        for i, (bias, activation) in enumerate(zip(biases, activations, strict=True)):
            units = units @ weights[i] if i else units
            units += bias
            ACTIVATE[activation](units)
        result[first : first + step] = units
    return result if _is_moderate(result) else None
