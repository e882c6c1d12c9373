from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from warpfit.ops.divergence import Divergence
from warpfit.ops.spmm.matrix import Term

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


def model_sums(
    indices: Tensor, values: Tensor, factors: Sequence[Tensor], mode: int, term: Term, scale: float
) -> Tensor:
    (count, rank, size), floor = factors[mode].shape, Divergence(1, scale).floor(values.dtype)
    out = values.new_zeros(count, 1 if term == "loss" else rank, size)
    step = _SLAB_ELEMENTS // (count * rank) + 1
    for places, x in zip(indices.split(step, 1), (values * scale).split(step), strict=True):
        picked = [factor[..., own] for factor, own in zip(factors, places, strict=True)]
        own, others = picked.pop(mode), reduce(Tensor.mul, picked)
        ratios = x / (own * others).sum(1, keepdim=True).clamp(min=floor)
        out.index_add_(2, places[mode], x.xlogy(ratios) - x if term == "loss" else ratios * others)
    return out
