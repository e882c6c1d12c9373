"""In blocks of rows that stay in a CPU's cache. Sparse points go this way on every device."""

import math

import torch
from torch import Tensor

from warpfit.ops.distances.points import NOISE, OF_DISTANCE, Function, Points
from warpfit.ops.sparse_dots import sparse_dots
from warpfit.runtime.slabs import slabs

_BLOCK_CELLS, _GPU_BLOCK_CELLS = 1 << 18, 1 << 25
_LEAST_ROWS = 128  # fewer would slow the product down


def _blocks(rows: int, x: Points, y: Points) -> list[slice]:
    cells = _BLOCK_CELLS if y.norms.is_cpu else _GPU_BLOCK_CELLS
    if x.is_sparse and not y.is_sparse:  # each block has y laid out by feature
        cells = max(cells, min(y.values.numel(), _GPU_BLOCK_CELLS))
    elif y.is_sparse and not x.is_sparse:  # and here x
        cells = cells * len(y) // max(len(y), x.values.shape[1])
    return [part for (part,) in slabs([rows], max(cells // len(y), _LEAST_ROWS))]


def _products(x: Points, y: Points, out: Tensor | None = None) -> Tensor:
    if x.is_sparse and y.is_sparse:
        return sparse_dots(x.values, y.values.transposed, out)
    if not (x.is_sparse or y.is_sparse):
        return torch.matmul(x.values, y.values.mT, out=out)
    products = x.values @ y.values.T if x.is_sparse else (y.values @ x.values.T).T
    return products if out is None else out.copy_(products)


def _evaluate(x: Points, y: Points, function: Function, out: Tensor | None = None) -> Tensor:
    """It works in place, since a CPU's time goes on passes over memory. Sets may be stacked."""
    kind, gamma, limits = function.kind, function.gamma, torch.finfo(x.norms.dtype)
    value, norms = _products(x, y, out), x.norms[..., None]
    if kind in OF_DISTANCE:
        torch.add(y.norms[..., None, :], value, alpha=-2, out=value).add_(norms)
    if gamma is None or function.constants is None:
        return value.clamp_(min=0)
    (offset, degree), gamma = function.constants, gamma[..., None, :]
    if kind in OF_DISTANCE:
        value.masked_fill_(value < NOISE * limits.eps * norms, 0)
    if kind == "rbf":  # a CPU is slow where the result underflows
        return value.mul_(-gamma).clamp_(min=0.9 * math.log(limits.tiny)).exp_()
    if kind == "ukf":
        return value.mul_(gamma).log1p_().mul_(-degree).exp_()
    value.mul_(gamma).add_(offset)
    return value.tanh_() if kind == "sigmoid" else value.pow_(degree.item())


def nearest(x: Points, y: Points, excluded: Tensor | None) -> Tensor:
    labels = x.norms.new_empty(len(x), dtype=torch.int32)
    for rows in _blocks(len(x), x, y):
        scores = torch.add(y.norms, _products(x[rows], y), alpha=-2)
        if excluded is not None:
            scores.scatter_(1, excluded[rows, None].long(), math.inf)
        labels[rows] = scores.argmin(1)
    return labels


def pairwise(
    x: Points, y: Points, function: Function, rows: Tensor | None, out: Tensor, slots: Tensor | None
) -> None:
    for part in _blocks(len(x if rows is None else rows), x, y):
        some = x[part if rows is None else rows[part]]
        if slots is None:
            _evaluate(some, y, function, out[part])
        elif (slots[part].diff() == 1).all():
            _evaluate(some, y, function, out.narrow(0, slots[part][0], len(some)))
        else:
            out.index_copy_(0, slots[part], _evaluate(some, y, function))


def among(x: Points, function: Function, sets: Tensor, out: Tensor) -> None:
    step = max(_BLOCK_CELLS // (sets.shape[1] * max(sets.shape[1], x.values.shape[1])), 1)
    for chosen, result in zip(sets.split(step), out.split(step), strict=True):
        _evaluate(some := x[chosen], some, function[chosen], result)


def combine(x: Points, y: Points, function: Function, weights: Tensor) -> Tensor:
    return torch.cat([_evaluate(x[rows], y, function) @ weights for rows in _blocks(len(x), x, y)])
