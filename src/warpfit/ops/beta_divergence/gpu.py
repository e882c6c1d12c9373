from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.beta_divergence.config import Plan
from warpfit.ops.divergence import Divergence
from warpfit.ops.sums import add_rows
from warpfit.ops.tiling import WARP, ceil_div, padded_shared_memory
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("beta_divergence.cu")


def contract(
    x: Tensor,
    own: Tensor,
    other: Tensor,
    loss: Divergence,
    missing: bool,
    coarse: bool,
    plan: Plan,
    spec: DeviceSpec,
) -> tuple[Tensor, ...]:
    """The numerator and the denominator; or with no outputs, the divergences alone."""
    (models, rank, rows), depth = own.shape, other.shape[2]
    module = rtc.module(
        _SOURCE,
        spec,
        REAL=rtc.C_TYPES[x.dtype],
        WIDE=int(x.dtype == torch.float64),
        COARSE=int(coarse),
        BETA=loss.beta,
        FLOOR=loss.floor(x.dtype),
        BANDS=plan.bands,
        TEAM=plan.team,
        TILES=plan.tiles,
        WARPS=plan.warps,
        RESIDENT=plan.resident,
        DEPTH=plan.depth,
        STAGES=plan.stages,
        VECTOR=plan.vector,
        PREFETCH=256 if plan.depth_last else 128,
        DEPTH_LAST=int(plan.depth_last),
        MISSING=int(missing),
        OUTPUTS=plan.outputs,
    )
    steps, tiles = ceil_div(depth, plan.depth), ceil_div(rows, plan.rows)
    packed = x.new_empty(models * steps * plan.packed_bytes // x.itemsize)
    grid = (steps, plan.depth // 8, models)
    module.launch(
        "pack", grid, (WARP, plan.bands * plan.team), other, packed, rank, depth, pdl=True
    )
    shared_denominator = [add_rows(other[None], spec)] if plan.outputs == 1 else []

    splits = ceil_div(steps, plan.steps)
    if plan.outputs:
        out = x.new_empty(splits, plan.outputs, *own.shape)
    else:
        out = x.new_empty(splits * tiles, models, plan.warps, dtype=torch.float64)
    module.launch(
        "contract",
        (tiles * models, splits),
        (WARP * plan.warps,),
        *(x, own, packed, out),
        *(models, rank, rows, depth, plan.steps, loss.scale),
        shared=padded_shared_memory(plan.shared_memory, tiles * models * splits, spec),
        pdl=True,
    )
    if not plan.outputs:
        return (out.sum((0, 2)),)
    return (*out.unbind(1), *shared_denominator)
