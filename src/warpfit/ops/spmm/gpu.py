from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.divergence import Divergence
from warpfit.ops.spmm.config import Plan
from warpfit.ops.spmm.matrix import SparseMatrix, Term
from warpfit.ops.tiling import add_splits, ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("spmm.cu")


def _by_slice(factor: Tensor, width: int) -> Tensor:
    models, rank, size = factor.shape
    rows = (factor.new_empty if rank == width else factor.new_zeros)(models, size, width)
    rows[..., :rank] = factor.mT
    return rows


def spmm(
    x: SparseMatrix,
    own: Tensor,
    other: Tensor,
    term: Term,
    scale: float,
    plan: Plan,
    spec: DeviceSpec,
) -> Tensor:
    (rows, depth), (models, rank, _), dtype = x.shape, other.shape, other.dtype
    module = rtc.module(
        _SOURCE,
        spec,
        REAL=rtc.C_TYPES[dtype],
        INDEX=rtc.C_TYPES[x.rows.dtype],
        BETA=1,
        FLOOR=Divergence(1, scale).floor(dtype),
        TERM=term,
        VECTORS=plan.vectors,
        LANES=plan.lanes,
        SPAN=plan.span,
        STAGED=int(plan.staged),
        THREADS=plan.threads,
    )
    panels, width = ceil_div(depth, plan.width), 16 * plan.vectors // dtype.itemsize
    out = other.new_empty(models, panels, rows, 16 // dtype.itemsize if term == "loss" else width)
    module.launch(
        "spmm",
        (ceil_div(rows, plan.turns * plan.threads // spec.warp), panels, models),
        (plan.threads,),
        *(x.starts(plan.width), x.columns, x.values),
        *(0 if term == "plain" else _by_slice(own, width), _by_slice(other, width), out),
        *(rows, depth, plan.width, plan.turns, scale),
        shared=16 * plan.vectors * plan.width * plan.staged,
    )
    if term == "loss":
        return out.sum((1, 2, 3), dtype=torch.float64)
    return add_splits(out.transpose(0, 1))[..., :rank].mT.contiguous()
