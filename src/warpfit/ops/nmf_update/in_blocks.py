"""Coordinate descent at a rank whose normal matrix is too large for a thread block.

The components go through the kernel in blocks, each with the others' part taken off its targets.
"""

import torch
from torch import Tensor

from warpfit.ops.nmf_update import config, gpu
from warpfit.ops.nmf_update.factor import DEAD, Factor, FactorUpdate, MovingFactor
from warpfit.ops.ttm import ttm
from warpfit.runtime.device import DeviceSpec


def descend(
    own: Factor | MovingFactor,
    normal: Tensor,
    targets: Tensor,
    rule: FactorUpdate,
    spec: DeviceSpec,
) -> None:
    """As the reference, but `normal` is `(models, rank, rank)`."""
    (models, rank, _), violations = targets.shape, []
    width = config.block_width(targets.shape, targets.itemsize, spec)
    for first in range(0, rank, width):
        block = slice(first, first + width)
        coupling = normal[:, block].to(targets.dtype, copy=True)
        coupling[..., block] = 0
        pairs = zip(own.values, coupling, strict=True)
        rest = targets[:, block] - torch.cat([ttm(v[None], c, "highest") for v, c in pairs])
        inner = normal[:, block, block].contiguous()
        values, norms = own.values[:, block].contiguous(), normal.new_empty(models, 2)
        part = Factor(values, torch.empty_like(values), torch.empty_like(inner), norms)
        # The kernel takes products with the other factor's components at length 1.
        rest *= inner.diagonal(0, 1, 2).clamp(min=DEAD).rsqrt_()[..., None]
        plan = config.plan(rest.shape, rest.itemsize, spec)
        assert plan is not None
        gpu.least_squares(part, inner, rest, 1.0, rule, plan, spec)
        own.values[:, block] = part.values
        violations.append(norms[:, 0])
    torch.stack(
        [sum(violations[1:], violations[0]), targets.sum((1, 2))], 1, out=own.gradient_norms
    )
