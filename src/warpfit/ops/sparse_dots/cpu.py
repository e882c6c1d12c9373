from typing import Any

import numpy as np
from torch import Tensor

from warpfit.ops.sparse_rows import SparseRows
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import in_pieces

_COST = 64  # of a result, in multiplications of dense rows


@compiled("contract")
def _fill(x: Any, by_feature: Any, out: Any, first: int, stop: int) -> None:
    (pointers, features, values), (starts, samples, others) = x, by_feature
    for row in range(first, stop):
        sums = out[row]
        sums[:] = 0
        for entry in range(pointers[row], pointers[row + 1]):
            feature, value = features[entry], values[entry]
            for other in range(np.uint64(starts[feature]), np.uint64(starts[feature + 1])):
                sums[np.uint64(samples[other])] += value * others[other]


def sparse_dots(x: SparseRows, by_feature: SparseRows, out: Tensor) -> None:
    arrays = x.arrays, by_feature.arrays, out.numpy()
    in_pieces(lambda *span: _fill(*arrays, *span), len(x), _COST * out.shape[1])
