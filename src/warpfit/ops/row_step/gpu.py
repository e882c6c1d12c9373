from pathlib import Path

from torch import Tensor

from warpfit.ops.row_step.config import Plan
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("row_step.cu")


def row_step(
    normal: Tensor,
    target: Tensor,
    current: Tensor,
    nonnegative: bool,
    relaxation: float,
    damping: float,
    passes: int,
    settled: float,
    plan: Plan,
) -> tuple[Tensor, Tensor]:
    models, rows, rank = target.shape
    moved, gains = target.new_empty(models, rows, rank), target.new_empty(models, rows)
    rtc.module(_SOURCE, plan.spec, **plan.macros).launch(
        "row_step",
        (plan.blocks(models * rows),),
        (plan.threads,),
        *(normal.contiguous(), target.contiguous(), current.contiguous(), moved, gains),
        *(models, rows, rank, normal.shape[1], int(nonnegative), passes),
        *(relaxation, damping, settled),
        shared=plan.shared_memory(rank),
    )
    return moved, gains.sum(1)
