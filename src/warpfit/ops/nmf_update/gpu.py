from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops import sums
from warpfit.ops.als_update import config as als_config
from warpfit.ops.als_update.gpu import normalise
from warpfit.ops.nmf_update.config import MOST_THREADS, BlockPlan, Plan
from warpfit.ops.nmf_update.factor import DEAD, SHRINK, Factor, FactorUpdate, MovingFactor
from warpfit.ops.row_step import config as rows
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_FINISHERS, _PIECE, _ACROSS = 256, 16, 16


def rescale(
    values: Tensor, numerator: Tensor, denominator: Tensor, rule: FactorUpdate, spec: DeviceSpec
) -> None:
    models, rank, size = values.shape
    source, real = Path(__file__).with_name("rescale.cu"), rtc.C_TYPES[values.dtype]
    shared = int(denominator.shape != numerator.shape)
    module = rtc.module(source, spec, REAL=real, SHARED=shared, SHRINK=SHRINK, THREADS=sums.THREADS)
    block = sums.block_for(len(numerator))
    module.launch(
        "rescale",
        (models * rank * ceil_div(size, block[0]),),
        block,
        *(values, numerator, denominator, len(numerator), numerator.stride(0), size),
        *(rule.l1, rule.l2, rule.step, rule.power, rule.least),
        pdl=True,
    )


def module_for(
    plan: Plan, dtype: torch.dtype, spec: DeviceSpec, *, descends: bool, moves: bool
) -> rtc.Module:
    return rtc.module(
        Path(__file__).with_name("least_squares.cu"),
        spec,
        REAL=rtc.C_TYPES[dtype],
        DESCEND=int(descends),
        MOVES=int(moves),
        LANES=plan.lanes,
        SPAN=plan.span,
        EACH=plan.each,
        MOST_THREADS=MOST_THREADS,
        FINISHERS=_FINISHERS,
        PIECE=_PIECE,
        ACROSS=_ACROSS,
        DEAD=DEAD,
        SHRINK=SHRINK,
    )


def least_squares(
    own: Factor | MovingFactor,
    other_gram: Tensor,
    products: Tensor,
    scale: float,
    rule: FactorUpdate,
    plan: Plan,
    spec: DeviceSpec,
) -> None:
    (models, rank, size), has_units = own.values.shape, isinstance(own, Factor)
    units, moves = (own[1], 0) if has_units else (0, own[1])
    module = module_for(plan, products.dtype, spec, descends=rule.passes > 0, moves=not has_units)
    gram_parts = products.new_empty(models, plan.blocks, plan.padded, plan.padded)
    norm_parts = own.gradient_norms.new_empty(models, plan.blocks, plan.threads // spec.warp, 2)
    module.launch(
        "update",
        (plan.blocks, models),
        (plan.threads,),
        *(own.values, moves, products, other_gram, gram_parts, norm_parts, rank, size),
        *(rule.passes, scale, rule.l1, rule.l2, rule.step, rule.least),
        shared=plan.shared_memory(products.itemsize),
        pdl=True,
    )
    module.launch(
        "finish",
        (
            has_units * ceil_div(size, _PIECE * _FINISHERS) + ceil_div(rank, _ACROSS) + 1,
            rank,
            models,
        ),
        (_FINISHERS,),
        *(own.values, gram_parts, norm_parts, units, own.gram, own.gradient_norms),
        *(rank, size, plan.blocks, plan.threads // spec.warp),
    )


def in_blocks(
    own: Factor | MovingFactor,
    other_gram: Tensor,
    targets: Tensor,
    rule: FactorUpdate,
    plan: BlockPlan,
    spec: DeviceSpec,
) -> None:
    (models, rank, size), source = targets.shape, Path(__file__).with_name("in_blocks.cu")
    normal = targets.new_empty(other_gram.shape).copy_(other_gram)
    if rule.l2:
        normal.diagonal(0, 1, 2).add_(rule.l2)
    spare, norms = targets.new_empty(targets.shape), own.gram.new_empty(models, 2, size)
    tile = {"ROWS": plan.rows, "WIDTH": plan.width, "DEPTH": plan.depth, "THREADS": plan.threads}
    rtc.module(source, spec, REAL=rtc.C_TYPES[targets.dtype], DEAD=DEAD, **tile).launch(
        "update",
        (ceil_div(size, plan.rows), models),
        (plan.threads,),
        *(own.values, targets.contiguous(), normal, own.values.clone(), spare, norms),
        *(rank, size, rule.passes, rule.l1, rule.step),
        shared=plan.shared_memory(targets.itemsize),
    )
    torch.sum(norms, 2, out=own.gradient_norms)


def by_rows(
    own: Factor,
    other: Factor,
    products: Tensor,
    scale: float,
    rule: FactorUpdate,
    row_grams: Tensor,
    teams: rows.Plan,
    spec: DeviceSpec,
) -> None:
    models, rank, size = own.values.shape
    source, real = Path(__file__).with_name("by_rows.cu"), rtc.C_TYPES[products.dtype]
    wide, norms = own.gram.new_empty(models, rank, size), own.gram.new_empty(models, 2, size)
    rtc.module(source, spec, REAL=real, DEAD=DEAD, **teams.macros).launch(
        "by_rows",
        (teams.blocks(models * size),),
        (teams.threads,),
        *(own.values, products, other.gram, row_grams, wide, norms),
        *(models, size, rank, row_grams.shape[1], rule.passes),
        *(scale, rule.l1, rule.l2, rule.step),
        shared=teams.shared_memory(rank),
    )
    torch.sum(norms, 2, out=own.gradient_norms)
    lengths = own.gram.new_empty(models, rank, 1)
    normalise(wide, (own.units, lengths, own.gram), als_config.plan(models, rank, size, spec))
    own.gram.mul_(lengths * lengths.mT)
