from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.als_update.config import SIDE, Plan
from warpfit.ops.als_update.models import TRACE, Models
from warpfit.ops.row_step import config as rows
from warpfit.runtime.cuda import rtc

_BLOCK = (SIDE, SIDE)
Outputs = tuple[Tensor, Tensor, Tensor]  # rows of length 1, their lengths, and their Gram matrices


def _module(factor: Tensor, plan: Plan, scaled: torch.dtype = torch.float64) -> rtc.Module:
    return rtc.module(
        Path(__file__).with_name("als_update.cu"),
        plan.spec,
        REAL=rtc.C_TYPES[factor.dtype],
        SCALED=rtc.C_TYPES[scaled],
        SIDE=SIDE,
        PADDED=plan.padded_rank,
        TRACE=TRACE,
        SPILL=int(plan.spill),
    )


def _parts(scaled: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """For each block's share of the Gram matrix, and of the gain."""
    count, rank, _ = scaled.shape
    return scaled.new_empty(count, plan.blocks, rank, rank), scaled.new_empty(count, plan.blocks)


def normalise_parts(
    scaled: Tensor, parts: tuple[Tensor, Tensor], outputs: Outputs, gain: Tensor | int, plan: Plan
) -> None:
    count, rank, size = scaled.shape
    arguments = (scaled, *parts, *outputs, gain, rank, size, *(part.shape[1] for part in parts))
    _module(outputs[0], plan, scaled.dtype).launch(
        "normalise", (count * rank, plan.chunks), _BLOCK, *arguments
    )


def normalise(
    scaled: Tensor,
    outputs: Outputs,
    plan: Plan,
    row_gains: Tensor | int = 0,
    gain: Tensor | int = 0,
) -> None:
    """From float64 `scaled (models, rank, size)`. Any `row_gains` are added up in `gain`."""
    (count, rank, size), parts = scaled.shape, _parts(scaled, plan)
    arguments = (scaled, row_gains, *parts, rank, size)
    _module(outputs[0], plan).launch("gather", (count, plan.blocks), _BLOCK, *arguments)
    normalise_parts(scaled, parts, outputs, gain, plan)


def als_update(models: Models, mode: int, product: Tensor, gain: Tensor, plan: Plan) -> None:
    count, rank, size = product.shape
    factor, weights, grams = models.factors[mode], models.weights, models.grams
    spill = weights.new_empty(plan.spill * count, plan.blocks, 2, plan.padded_rank**2)
    scaled = weights.new_empty(count, rank, size)
    parts = _parts(scaled, plan)
    _module(factor, plan).launch(
        "step",
        (count, plan.blocks),
        _BLOCK,
        *(product, factor, weights, grams, models.controls, spill, scaled, *parts),
        *(len(grams), mode, rank, size, models.ridge),
    )
    normalise_parts(scaled, parts, (factor, weights, grams[mode]), gain, plan)


def by_rows(
    models: Models,
    mode: int,
    product: Tensor,
    gain: Tensor,
    row_grams: Tensor | None,
    nonnegative: bool,
    plans: tuple[rows.Plan, Plan],
) -> None:
    (count, rank, size), (teams, plan) = product.shape, plans
    factor, weights, grams = models.factors[mode], models.weights, models.grams
    scaled, row_gains = weights.new_empty(count, rank, size), weights.new_empty(count, size)
    source, real = Path(__file__).with_name("by_rows.cu"), rtc.C_TYPES[factor.dtype]
    macros = {"REAL": real, "PASSES": rows.PASSES, "TRACE": TRACE, **teams.macros}
    normals, gram_count = (0, 1) if row_grams is None else (row_grams, row_grams.shape[1])
    penalties = 0 if models.penalties is None else models.penalties
    rtc.module(source, plan.spec, **macros).launch(
        "by_rows",
        (teams.blocks(count * size),),
        (teams.threads,),
        *(product, factor, weights, grams, normals, penalties, models.controls, scaled, row_gains),
        *(count, size, rank, gram_count, len(grams), mode, int(nonnegative), models.ridge),
        shared=teams.shared_memory(rank),
    )
    normalise(scaled, (factor, weights, grams[mode]), plan, row_gains, gain)
