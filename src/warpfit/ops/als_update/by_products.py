"""The update as large products with an inverse that is made once: for high ranks and long modes."""

import torch
from torch import Tensor

from warpfit.ops.als_update import config, gpu
from warpfit.ops.als_update.models import Models
from warpfit.ops.als_update.reference import normal_matrices
from warpfit.ops.dispatch import spec_for
from warpfit.ops.gauss_jordan import inverse


def _step(
    models: Models, mode: int, product: Tensor, normal: Tensor, inverted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """As `long_rows.step`, by the vendor's products."""
    relaxation, damping = models.controls[..., None, None].unbind(1)
    scaled = models.factors[mode] * models.weights[..., None]
    gradient = product.to(torch.float64, copy=True).baddbmm_(normal, scaled, alpha=-1)
    move = inverted.mul_(relaxation) @ gradient
    gains = gradient.mul_(2 - relaxation).addcmul_(move, damping).mul_(move).sum(2)
    return scaled.add_(move), (scaled @ scaled.mT)[:, None], gains


def als_update(models: Models, mode: int, product: Tensor, gain: Tensor, plan: config.Plan) -> None:
    normal = normal_matrices(models, mode, None)[:, 0]
    system = models, mode, product, normal, inverse(normal, models.controls[:, 1])
    spec = spec_for("long_rows", product)
    if spec and (long := config.plan_long(product.shape, product.itemsize, spec)):
        from warpfit.ops.als_update import long_rows

        scaled, grams, gains = long_rows.step(*system, long)
    else:
        scaled, grams, gains = _step(*system)
    outputs = models.factors[mode], models.weights, models.grams[mode]
    gpu.normalise_parts(scaled, (grams, gains), outputs, gain, plan)
