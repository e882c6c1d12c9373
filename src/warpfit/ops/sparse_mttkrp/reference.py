from collections.abc import Sequence

from torch import Tensor

_SLAB_ELEMENTS = 1 << 22


def sparse_mttkrp(
    rows: Tensor, indices: Sequence[Tensor], values: Tensor, factors: Sequence[Tensor], size: int
) -> Tensor:
    out = values.new_zeros(size, factors[0].shape[1])
    step = _SLAB_ELEMENTS // max(out.shape[1], 1) + 1
    for first in range(0, len(values), step):
        some = slice(first, first + step)
        terms = values[some, None]
        for index, factor in zip(indices, factors, strict=True):
            terms = terms * factor[index[some]]
        out.index_add_(0, rows[some], terms)
    return out
