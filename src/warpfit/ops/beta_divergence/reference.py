from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from warpfit.ops.divergence import Divergence
from warpfit.ops.observed import Observed


def _patches(x: Tensor, models: int, on_gpu: int = 4096) -> Iterator[tuple[slice, ...]]:
    """Of (models, rows, columns), as near to square as they can be."""
    side = 512 if x.is_cpu else on_gpu  # on a CPU, a patch stays cached
    cells = side * side
    width = min(max(cells // len(x), side), x.shape[1])
    height = min(cells // width, len(x))
    steps = (cells // (width * height), height, width)
    cuts = zip((models, *x.shape), steps, strict=True)
    return product(*([slice(i, i + step) for i in range(0, size, step)] for size, step in cuts))


def gradient_parts(
    x: Tensor, factors: Sequence[Tensor], axis: int, loss: Divergence, observed: Observed | None
) -> tuple[Tensor, Tensor]:
    out = x.new_zeros(1 if loss.beta == 1 and observed is None else 2, *factors[axis].shape)
    for some, i, j in _patches(x, len(factors[0])):
        left, right = factors[0][some, :, i], factors[1][some, :, j]
        cells, known = x[i, j], observed and observed.where(x, (i, j))
        if known is not None:
            cells = cells.where(known, 0)
        numerator, denominator = loss.gradient_parts(cells * loss.scale, left.mT @ right)
        if known is not None:
            denominator = (
                known.to(x.dtype).expand_as(numerator)
                if denominator is None
                else denominator.mul_(known)
            )
        for sums, terms in zip(
            out, [numerator] if denominator is None else [numerator, denominator], strict=True
        ):
            if axis == 0:
                sums[some, :, i] += right @ terms.mT
            else:
                sums[some, :, j] += left @ terms
    return out[:1], out[1:] if len(out) == 2 else factors[1 - axis][None].sum(3, keepdim=True)


def slice_divergences(
    x: Tensor, factors: Sequence[Tensor], axis: int, loss: Divergence, observed: Observed | None
) -> Tensor:
    totals = x.new_zeros(len(factors[0]), x.shape[axis], dtype=torch.float64)
    for some, i, j in _patches(x, len(totals), on_gpu=2048):
        terms = loss.terms(
            x[i, j], factors[0][some, :, i].double().mT @ factors[1][some, :, j].double()
        )
        if observed is not None:
            terms = terms.where(observed.where(x, (i, j)), 0)
        totals[some, (i, j)[axis]] += terms.sum(2 - axis)
    return totals


def divergence(
    x: Tensor, factors: Sequence[Tensor], loss: Divergence, observed: Observed | None
) -> Tensor:
    return slice_divergences(x, factors, int(x.shape[1] < len(x)), loss, observed).sum(1)
