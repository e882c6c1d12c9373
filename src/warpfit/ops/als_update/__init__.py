"""One factor's least-squares update, for many CP models at once, in float64.

With A the factor times the weights, M its MTTKRP, and V the element-wise product of the other
modes' Gram matrices plus `ridge` on the diagonal:

    step = (V + damping)⁻¹ (M − V A),    A ← A + relaxation · step

Solving for the step leaves alone what a singular V does not determine, and gives the fall of
the loss, its *gain*, as a sum of small terms with no cancellation.
"""

import torch
from torch import Tensor

from warpfit.ops.als_update import config, reference
from warpfit.ops.als_update.models import Models
from warpfit.ops.dispatch import spec_on
from warpfit.ops.row_step import config as rows


def has_kernels(device: torch.device) -> bool:
    """Whether the update runs on our kernels, which a CUDA graph can capture."""
    return all(spec_on(kernel, device) for kernel in ("als_update", "gauss_jordan"))


def workspace(count: int, rank: int, size: int, device: torch.device) -> int:
    """An upper estimate of the bytes that one update allocates."""
    if (spec := spec_on("als_update", device)) is None:
        return 8 * count * rank * (6 * size + 5 * rank)
    plan = config.plan(count, rank, size, spec)
    arrays = 1 if plan.fused else 3
    return (
        8 * count * (arrays * rank * size + 3 * (plan.blocks * plan.padded_rank**2 + 2 * rank**2))
    )


def als_update(models: Models, mode: int, product: Tensor, gain: Tensor) -> None:
    """Update `mode` in place from its contiguous MTTKRP, and write `gain (models,)`."""
    if (spec := spec_on("als_update", product.device)) is None:
        return reference.als_update(models, mode, product, gain)
    from warpfit.ops.als_update import by_products, gpu

    plan = config.plan(*product.shape, spec)
    return (gpu if plan.fused else by_products).als_update(models, mode, product, gain, plan)


def workspace_by_rows(count: int, rank: int, size: int, masked: bool, device: torch.device) -> int:
    if rows.spec_for(rank, device) is None:
        return 8 * count * rank * size * (10 + 4 * rank * masked)
    return workspace(count, rank, size, device) + 8 * count * size * (1 + rank**2 * masked)


def by_rows(
    models: Models,
    mode: int,
    product: Tensor,
    gain: Tensor,
    row_grams: Tensor | None,
    nonnegative: bool,
) -> None:
    """The update by `row_step`, for missing cells, a bound or `penalties`.

    Contiguous `row_grams (models, 1 or size, rank, rank)` replace the product of the other modes'
    Gram matrices.
    """
    count, rank, size = product.shape
    if (spec := rows.spec_for(rank, product.device)) is None:
        return reference.by_rows(models, mode, product, gain, row_grams, nonnegative)
    from warpfit.ops.als_update import gpu

    plans = rows.plan(rank, spec), config.plan(count, rank, size, spec)
    return gpu.by_rows(models, mode, product, gain, row_grams, nonnegative, plans)
