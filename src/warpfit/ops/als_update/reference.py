from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.als_update.models import VANISHED, Models
from warpfit.ops.row_step.reference import row_step

# With fewer multiplications than this, the calls are the cost, and NumPy's are much cheaper.
_SMALL = 1 << 17


def als_update(models: Models, mode: int, product: Tensor, gain: Tensor) -> None:
    tensors = (models.factors[mode], models.weights, models.grams, models.controls, product, gain)
    if product.is_cpu and product.numel() * product.shape[1] < _SMALL:
        _update(np, mode, models.ridge, *(tensor.numpy() for tensor in tensors))
    else:
        _update(torch, mode, models.ridge, *tensors)


def _update(library: Any, mode: int, ridge: float, *arrays: Any) -> None:
    factor, weights, grams, controls, product, gain = arrays
    relaxation, damping = controls[:, :1, None], controls[:, 1:, None]
    identity = library.eye(weights.shape[1], dtype=weights.dtype, device=weights.device)
    grams[mode] = 1
    normal = grams.prod(0) + ridge * identity
    scaled = factor * weights[..., None]
    gradient = product - normal @ scaled
    step = relaxation * (library.linalg.inv(normal + damping * identity) @ gradient)
    gain[...] = (step * (gradient * (2 - relaxation) + step * damping)).sum((1, 2))
    scaled += step

    gram = scaled @ scaled.mT
    squares = gram.diagonal(0, 1, 2)
    shrink = (squares > VANISHED) * squares.clip(VANISHED) ** -0.5
    weights[...] = squares * shrink
    factor[...] = scaled * shrink[..., None]
    grams[mode] = gram * shrink[..., None] * shrink[:, None]


def normal_matrices(models: Models, mode: int, row_grams: Tensor | None) -> Tensor:
    """With their ridges. It overwrites `row_grams`, and the mode's Gram matrices."""
    models.grams[mode] = 1
    normal = models.grams.prod(0)[:, None] if row_grams is None else row_grams
    if models.ridge:
        normal.diagonal(0, 2, 3).add_(models.ridge)
    if (penalties := models.penalties) is not None:
        normal.diagonal(0, 2, 3).add_((penalties.sum(0) - penalties[mode])[:, None])
    return normal


def take_rows(models: Models, mode: int, rows: Tensor) -> None:
    """Make float64 `rows (models, size, rank)` the mode's factor times the weights."""
    factor, weights = models.factors[mode], models.weights
    torch.linalg.vector_norm(rows, dim=1, out=weights)
    alive = weights > VANISHED**0.5
    # A component at zero keeps its direction, so that the next mode's update can bring it back.
    unit = (rows.mT / weights[..., None]).where(alive[..., None], factor)
    weights *= alive
    factor.copy_(unit)
    torch.matmul(unit, unit.mT, out=models.grams[mode])


def by_rows(
    models: Models,
    mode: int,
    product: Tensor,
    gain: Tensor,
    row_grams: Tensor | None,
    nonnegative: bool,
) -> None:
    rows, gain[:] = row_step(
        normal_matrices(models, mode, row_grams),
        product.mT.double(),
        models.factors[mode].mT * models.weights[:, None],
        nonnegative=nonnegative,
        relaxation=models.controls[:, :1, None],
        damping=models.controls[:, 1:, None],
    )
    take_rows(models, mode, rows)
