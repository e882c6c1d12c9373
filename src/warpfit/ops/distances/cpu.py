from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.distances.points import Points
from warpfit.ops.distances.reference import blocks
from warpfit.runtime.cpu.jit import compiled


@compiled()
def _search(products: Any, norms: Any, excluded: Any, labels: Any) -> None:
    """The inner loop runs across the samples, where it vectorises."""
    least, best = np.full(len(labels), np.inf, norms.dtype), np.zeros(len(labels), np.int32)
    for centre in range(len(norms)):
        row, norm, index = products[centre], norms[centre], np.int32(centre)
        for i in range(len(row)):
            score = norm - (row[i] + row[i])
            closer = (score < least[i]) & (excluded[i] != index)
            least[i], best[i] = score if closer else least[i], index if closer else best[i]
    labels[:] = best


def nearest(x: Points, y: Points, excluded: Tensor | None) -> Tensor:
    labels = x.norms.new_empty(len(x), dtype=torch.int32)
    barred = np.full(len(x), -1, np.int32) if excluded is None else excluded.numpy()
    for rows in blocks(len(x), len(y)):
        products = (y.values @ x.values[rows].T).numpy()
        _search(products, y.norms.numpy(), barred[rows], labels.numpy()[rows])
    return labels
