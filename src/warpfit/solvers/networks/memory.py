"""Refuse a network that cannot fit, before any of it is made."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from warpfit.ops.layers.passes import pitch_for
from warpfit.ops.layers.sparse import Inputs
from warpfit.ops.sparse_rows import SparseRows
from warpfit.runtime.memory import require

# Copies of the weights. On the device: they, the moments, those moments while a loss is probed,
# and the best weights or a gradient. On the host: the fitted weights and moments.
_WORKING, _FITTED = 6, 3
_LBFGS_BYTES = 36 * 8  # for each weight: SciPy's ten pairs of vectors, and its working ones
_BATCH_COPIES = 6  # of a layer's units: they, their gradient, and what a pass makes on the way
_SPARSE_COPIES = 4  # of the entries: with the biases' ones, in batches, and transposed by sorting
_HOST = torch.device("cpu")


def require_network_memory(
    widths: Sequence[int], batch: int, x: Inputs, *, lbfgs: bool = False
) -> None:
    """For training on `x`, which is in place already."""
    sparse, itemsize = isinstance(x, SparseRows), x.dtype.itemsize
    shapes = [(a, b) if sparse and not i else (b, a) for i, (a, b) in enumerate(pairwise(widths))]
    stored = sum((rows + 1) * pitch_for(columns + 1) for rows, columns in shapes)
    weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    working = (_WORKING * stored + _BATCH_COPIES * batch * sum(widths[sparse:])) * itemsize
    working += _SPARSE_COPIES * x.nbytes if isinstance(x, SparseRows) else 0
    on_host = weights * (_LBFGS_BYTES if lbfgs else _FITTED * itemsize)
    remedy = "Use fewer features, narrower layers or "
    remedy += "solver='adam'" if lbfgs else "a smaller batch_size"
    require(working + on_host * (x.device == _HOST), x.device, remedy)
    require(on_host, _HOST, remedy)
