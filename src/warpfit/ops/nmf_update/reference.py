import torch
from torch import Tensor

from warpfit.ops.nmf_update.factor import DEAD, SHRINK, Factor, FactorUpdate, MovingFactor
from warpfit.ops.row_step.reference import row_step, times


def rescale(values: Tensor, numerator: Tensor, denominator: Tensor, rule: FactorUpdate) -> None:
    if rule.l1 or rule.l2:
        denominator = denominator + rule.l1 + rule.l2 * values
    ratio = (numerator / denominator).masked_fill_(denominator == 0, 1)
    if rule.power != 1:
        ratio.pow_(rule.power)
    if rule.step != 1:
        ratio = torch.maximum(rule.step * ratio + (1 - rule.step), ratio.clamp(max=SHRINK))
    zeros = torch.minimum(values, numerator) == 0
    values.mul_(ratio).clamp_(min=rule.least).masked_fill_(zeros, 0)


def descend(
    own: Factor | MovingFactor, normal: Tensor, targets: Tensor, rule: FactorUpdate
) -> None:
    """`normal` is `(models, 1 or size, rank, rank)` in float64, and has no penalty yet."""
    if rule.l2:
        normal = normal.diagonal_scatter(normal.diagonal(0, 2, 3) + rule.l2, 0, 2, 3)
    rows, wanted = own.values.mT.double(), targets.mT.double() - rule.l1
    gradients = wanted - times(normal, rows)
    alive = (normal.diagonal(0, 2, 3) > DEAD).any(1, keepdim=True)
    free = gradients.abs().where(rows > 0, gradients.clamp(min=0)) * alive
    own.gradient_norms.copy_(torch.stack([free.sum((1, 2)), targets.sum((1, 2))], 1))
    moved, _ = row_step(
        normal, wanted, rows, nonnegative=True, relaxation=rule.step, damping=0, passes=rule.passes
    )
    # A component whose partner is zero stays as it is, so that the partner can return.
    own.values.copy_(moved.where(wanted > 0, 0).where(alive, rows).mT)
