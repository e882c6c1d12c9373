"""In blocks of rows that stay in a CPU's cache."""

import math

import torch
from torch import Tensor

from warpfit.ops.distances.points import NOISE, OF_DISTANCE, Function, Points

_BLOCK_CELLS = 1 << 18
_LEAST_ROWS = 128  # fewer would slow the product down
_FEW_CENTRES = 64


def blocks(rows: int, columns: int) -> list[slice]:
    step = max(_BLOCK_CELLS // columns, _LEAST_ROWS)
    return [slice(first, first + step) for first in range(0, rows, step)]


def evaluate(function: Function, products: Tensor, both: Tensor, gamma: Tensor | None) -> Tensor:
    """It overwrites `products`, and `both`, which is ‖x‖² + ‖y‖²."""
    value, kind = products, function.kind
    if kind in OF_DISTANCE:
        torch.add(both, value, alpha=-2, out=value)
        value *= torch.ge(value, both.mul_(NOISE * torch.finfo(both.dtype).eps), out=both)
    if gamma is None or function.constants is None:
        return value.abs_()  # not −0
    offset, degree = function.constants
    if kind == "rbf":  # a CPU is slow where the result underflows
        return value.mul_(-gamma).clamp_(min=0.9 * math.log(torch.finfo(both.dtype).tiny)).exp_()
    if kind == "ukf":
        return value.mul_(gamma).log1p_().mul_(-degree).exp_()
    value.mul_(gamma).add_(offset)
    return value.tanh_() if kind == "sigmoid" else value.pow_(degree.item())


def _block(x: Points, y: Points, function: Function, rows: slice | Tensor) -> Tensor:
    products = x.values[rows] @ y.values.T
    return evaluate(function, products, x.norms[rows, None] + y.norms, function.gamma)


def nearest(x: Points, y: Points, excluded: Tensor | None) -> Tensor:
    labels = x.norms.new_empty(len(x), dtype=torch.int32)
    for rows in blocks(len(x), len(y)):
        # Either way round, the search runs along the long axis, where it is vectorised.
        if few := (len(y) <= _FEW_CENTRES or not labels.is_cpu):
            scores = torch.addmm(y.norms[:, None], y.values, x.values[rows].T, alpha=-2).T
        else:
            scores = torch.addmm(y.norms, x.values[rows], y.values.T, alpha=-2)
        if excluded is not None:
            scores.scatter_(1, excluded[rows, None].long(), math.inf)
        labels[rows] = scores.T.min(0)[1] if few else torch.from_numpy(scores.numpy().argmin(1))
    return labels


def pairwise(
    x: Points, y: Points, function: Function, rows: Tensor | None, out: Tensor, slots: Tensor | None
) -> None:
    for part in blocks(len(x if rows is None else rows), len(y)):
        block = _block(x, y, function, part if rows is None else rows[part])
        if slots is None:
            out[part] = block
        else:
            out.index_copy_(0, slots[part], block)


def among(x: Points, function: Function, sets: Tensor, out: Tensor) -> None:
    step = max(_BLOCK_CELLS // (sets.shape[1] * max(sets.shape[1], x.values.shape[1])), 1)
    for chosen, result in zip(sets.split(step), out.split(step), strict=True):
        values, norms = x.values[chosen], x.norms[chosen]
        gamma = None if function.gamma is None else function.gamma[chosen][:, None]
        torch.bmm(values, values.mT, out=result)
        evaluate(function, result, norms[..., None] + norms[:, None], gamma)


def combine(x: Points, y: Points, function: Function, weights: Tensor) -> Tensor:
    return torch.cat([_block(x, y, function, rows) @ weights for rows in blocks(len(x), len(y))])
