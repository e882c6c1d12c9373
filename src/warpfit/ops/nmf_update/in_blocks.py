"""Coordinate descent at a rank whose normal matrix is too large for a thread block.

A pass takes the components a block at a time, and the tensor cores give each block's gradients.
So the steps are those that any lower rank, or a CPU, takes.
"""

from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.nmf_update.factor import DEAD, Factor, FactorUpdate, MovingFactor
from warpfit.ops.tiling import ceil_div
from warpfit.ops.ttm import ttm
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_THREADS = 64  # so that their rows and a block of the normal matrix fit in 48 KB
_LANES = 4  # that share a row's stretch, so that a warp still reads whole sectors
_BLOCK_BYTES = 256  # of a row, whose gradients stay in registers


def descend(
    own: Factor | MovingFactor,
    gram: Tensor,
    targets: Tensor,
    rule: FactorUpdate,
    spec: DeviceSpec,
) -> None:
    """As the reference, but with one `gram (models, rank, rank)` for all of a model's rows."""
    (models, rank, size), width = targets.shape, _BLOCK_BYTES // targets.itemsize
    macros = {"WIDTH": width, "THREADS": _THREADS, "LANES": _LANES, "DEAD": DEAD}
    source, real = Path(__file__).with_suffix(".cu"), rtc.C_TYPES[targets.dtype]
    module = rtc.module(source, spec, REAL=real, **macros)
    normals, norms = targets.new_empty(gram.shape).copy_(gram), gram.new_empty(models, 2, size)
    if rule.l2:
        normals.diagonal(0, 1, 2).add_(rule.l2)

    each_model = zip(own.values, normals, targets.contiguous(), norms, strict=True)
    for values, normal, wanted, row_norms in each_model:
        olds, old_fitted = values.clone(), ttm(values[None], normal, "highest")
        for first in [*range(0, rank, width)] * rule.passes:
            fitted = ttm(values[None], normal[first : first + width], "highest")
            module.launch(
                "descend_block",
                (ceil_div(size, _THREADS),),
                (_THREADS,),
                *(values[first], wanted[first], fitted, normal[first, first]),
                *(fitted.shape[1], rank, size, rule.l1),
                pdl=True,
            )
        fitted, roots = ttm(values[None], normal, "highest"), normal.diagonal().sqrt()
        module.launch(
            "stretch_step",
            (ceil_div(size * _LANES, _THREADS),),
            (_THREADS,),
            *(values, olds, wanted, old_fitted, fitted, roots, row_norms),
            *(rank, size, rule.l1, rule.step),
            pdl=True,
        )
    torch.sum(norms, 2, out=own.gradient_norms)
