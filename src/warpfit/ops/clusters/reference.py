import torch
from torch import Tensor

from warpfit.ops.sparse_rows import Rows

_CELLS_AT_ONCE = 1 << 24


def move(
    x: Rows, weights: Tensor | None, roundings: Tensor, old: Tensor, new: Tensor, digits: Tensor
) -> None:
    for rows in (old != new).nonzero()[:, 0].split(max(_CELLS_AT_ONCE // x.shape[1], 1)):
        rest = torch.nn.functional.pad(x[rows].to_dense().double(), (0, 1), value=1)
        rest = rest if weights is None else rest * weights[rows, None]
        left = old[rows]
        for sums, rounding in zip(digits.unbind(1), roundings, strict=True):
            rest = rest - (digit := rest + rounding - rounding)
            sums.index_add_(0, left[left >= 0], -digit[left >= 0]).index_add_(0, new[rows], digit)
    old.copy_(new)


def average(sums: Tensor, before: Tensor, centres: Tensor, summary: Tensor) -> None:
    is_empty = sums[:, -1:] == 0
    centres.copy_(torch.where(is_empty, before, sums[:, :-1] / sums[:, -1:]))
    summary[0], summary[1] = (centres - before).square_().sum(), is_empty.sum()
