"""A Tucker layer with two modes on each side."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpfit.ops import gemv, kron_matmul
from warpfit.ops.dispatch import spec_on
from warpfit.ops.kron_matmul import config
from warpfit.ops.layout import contiguous

Layer = Callable[..., Tensor]  # of contiguous tensors: x, the core, four factors and any bias


def _in_three_steps(
    lead: tuple[int, ...], shape: Any, ranks: Any, dtype: torch.dtype, device: torch.device
) -> Layer:
    count, inner, outer = math.prod(lead), ranks[0] * ranks[1], ranks[2] * ranks[3]
    reduce = kron_matmul.prepare(count, shape[:2], ranks[:2], True, dtype, device)
    mix = gemv.prepare(contiguous((outer, inner)), "identity", dtype, device)
    expand = kron_matmul.prepare(count, ranks[2:], shape[2:], False, dtype, device)

    def run(x: Tensor, core: Tensor, *others: Tensor) -> Tensor:
        reduce(x, others[0], others[1], None, reduced := x.new_empty(count, inner))
        if count == 1:
            mix(core, reduced[0], None, mixed := x.new_empty(outer))
        else:
            mixed = torch.nn.functional.linear(reduced, core.view(outer, inner))
        y = x.new_empty(*lead, shape[2] * shape[3])
        expand(mixed, others[2], others[3], others[4] if len(others) > 4 else None, y)
        return y

    return run


def prepare(
    lead: tuple[int, ...], shape: Any, ranks: Any, dtype: torch.dtype, device: torch.device
) -> Layer:
    """For inputs of shape `(*lead, features)`. `shape` and `ranks` have the inputs' modes first."""
    spec = spec_on("kron_matmul", device, dtype) if math.prod(lead) == 1 else None
    if not (spec and (plan := config.plan_one_sample(shape, ranks, dtype.itemsize, spec))):
        return _in_three_steps(lead, shape, ranks, dtype, device)
    from warpfit.ops.kron_matmul import gpu

    for_graphs = _in_three_steps(lead, shape, ranks, dtype, device)
    return gpu.one_sample(plan, lead, shape, ranks, dtype, device, spec, for_graphs)
