"""A factor's update under a constraint, one column after another, for many CP models at once.

With A the factor times the weights, g the gradient of a column a, and w the diagonal of each row's
normal matrix, the column moves to the y that minimises

    Σ (w / relaxation) (y − a)² − 2 g (y − a)  +  penalty(y)

among those that the constraint allows. A relaxation from 1 to 2 lowers the loss if that set is
convex. Unimodal columns are not, so there the relaxation stretches the finished step. That is then
made unimodal again, and kept only if it gains half of what it should. A GPU takes each
column's peak and pools from before the update, which leads to the same fixed points.

Every penalty grows with the square of the column. So the other modes cannot dodge it by taking
over the scale: to them it is a ridge on each component, which `Models.penalties` holds.
"""

import torch
from torch import Tensor

from warpfit.ops.als_update.models import Models
from warpfit.ops.column_step import config
from warpfit.ops.column_step.rule import UNIMODAL, Rule
from warpfit.ops.dispatch import spec_on
from warpfit.runtime.device import DeviceSpec


def spec_for(rank: int, device: torch.device) -> DeviceSpec | None:
    return spec_on("column_step", device) if rank <= config.LARGEST_RANK else None


def workspace(rule: Rule, count: int, rank: int, size: int, device: torch.device) -> int:
    """Beside that of `als_update.by_rows`."""
    is_searched = rule.kind == UNIMODAL and spec_for(rank, device) is not None
    return count * (config.work_bytes(size) + 8 * size) * (rank if is_searched else 1)


def _on_host(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.cpu()


def column_step(
    models: Models, mode: int, product: Tensor, gain: Tensor, row_grams: Tensor | None, rule: Rule
) -> None:
    """As `als_update.by_rows`. It also brings the mode's `penalties` up to date."""
    if (spec := spec_for(product.shape[1], product.device)) is not None:
        from warpfit.ops.column_step import gpu

        return gpu.column_step(models, mode, product, gain, row_grams, rule, spec)
    from warpfit.ops.column_step import cpu

    if product.is_cpu:
        return cpu.column_step(models, mode, product, gain, row_grams, rule)
    # PyTorch has no isotonic regression, so a GPU with no kernel for this borrows the host's loop.
    factors, fall = [factor.cpu() for factor in models.factors], gain.cpu()
    parts = (models.weights.cpu(), models.grams.cpu(), models.controls.cpu())
    host = Models(factors, *parts, models.ridge, _on_host(models.penalties))
    cpu.column_step(host, mode, product.cpu(), fall, _on_host(row_grams), rule)
    models.factors[mode][:], models.weights[:], gain[:] = factors[mode], host.weights, fall
    models.grams[mode] = host.grams[mode]
    if models.penalties is not None:
        models.penalties[mode] = rule.penalties(models.factors[mode])
    return None
