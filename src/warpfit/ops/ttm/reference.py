from functools import reduce

import torch
from torch import Tensor

from warpfit.ops.observed import Observed
from warpfit.runtime.memory import empty

# Below this many elements a matrix, a batched product costs more than unfolding slabs.
_SMALL_MATRIX = 1024
_SLAB_ELEMENTS = 1 << 18
_LONGEST_SUM = 1 << 14  # BLAS adds the terms of a thin product one by one, and its error grows


def ttm(x: Tensor, matrix: Tensor, columns_first: bool) -> Tensor:
    (before, depth, after), columns = x.shape, len(matrix)
    if depth > _LONGEST_SUM and x.dtype == torch.float32 and x.is_cpu:
        pieces = zip(x.split(_LONGEST_SUM, 1), matrix.split(_LONGEST_SUM, 1), strict=True)
        parts = (ttm(*piece, columns_first) for piece in pieces)
        return reduce(Tensor.add_, parts, next(parts).double()).float()
    out = empty((columns, before, after) if columns_first else (before, columns, after), x)
    product = out.transpose(0, 1) if columns_first else out
    if after == 1:
        torch.mm(x[:, :, 0], matrix.T, out=product[:, :, 0])
    elif before == 1:
        torch.mm(matrix, x[0], out=product[0])
    elif depth * after < _SMALL_MATRIX:
        step = max(_SLAB_ELEMENTS // max(after * (depth + columns), 1), 1)
        for slab, part in zip(x.split(step), product.split(step), strict=True):
            part.copy_(torch.tensordot(matrix, slab, ([1], [1])).transpose(0, 1))
    else:
        torch.bmm(matrix.expand(before, -1, -1), x, out=product)
    return out


def ttm_around(x: Tensor, matrix: Tensor, observed: Observed | None) -> Tensor:
    before, rows, after = x.shape
    out, step = empty((len(matrix), rows), x), max(_SLAB_ELEMENTS // (before * after), 1)
    for first in range(0, rows, step):
        cells = x[slab := (slice(None), slice(first, first + step))]
        if observed is not None:
            known = observed.where(x, slab)
            cells = known.to(x.dtype) if observed.ones else cells.where(known, 0)
        unfolded = cells.transpose(0, 1).reshape(-1, before * after, 1)
        out[slab] = ttm(unfolded, matrix, columns_first=True)[..., 0]
    return out
