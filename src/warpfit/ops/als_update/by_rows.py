"""The update where cells are missing, or the factor is non-negative."""

import torch
from torch import Tensor

from warpfit.ops.als_update.models import VANISHED, Models
from warpfit.ops.row_step import row_step


def workspace(count: int, rank: int, size: int, masked: bool) -> int:
    return 8 * count * rank * size * (10 + 4 * rank * masked)


def als_update(
    models: Models,
    mode: int,
    product: Tensor,
    gain: Tensor,
    row_grams: Tensor | None,
    nonnegative: bool,
) -> None:
    """`row_grams (models, size, rank, rank)` replace the product of the other Gram matrices."""
    factor, weights, grams = models.factors[mode], models.weights, models.grams
    grams[mode] = 1
    normal = grams.prod(0)[:, None] if row_grams is None else row_grams
    if models.ridge:
        normal.diagonal(0, 2, 3).add_(models.ridge)
    rows, gain[:] = row_step(
        normal,
        product.mT.double(),
        factor.mT * weights[:, None],
        nonnegative=nonnegative,
        relaxation=models.controls[:, :1, None],
        damping=models.controls[:, 1:, None],
    )
    torch.linalg.vector_norm(rows, dim=1, out=weights)
    alive = weights > VANISHED**0.5
    # A component at zero keeps its direction, so that the next mode's update can bring it back.
    unit = (rows.mT / weights[..., None]).where(alive[..., None], factor)
    weights *= alive
    factor.copy_(unit)
    torch.matmul(unit, unit.mT, out=grams[mode])
