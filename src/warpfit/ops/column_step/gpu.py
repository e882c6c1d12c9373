from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.als_update import config as update_config
from warpfit.ops.als_update.gpu import normalise
from warpfit.ops.als_update.models import TRACE, Models
from warpfit.ops.column_step.config import LARGEST_RANK, PLANES, Plan
from warpfit.ops.column_step.rule import LEAST_CURVATURE, UNIMODAL, Rule
from warpfit.ops.row_step.config import TINY
from warpfit.ops.tiling import MOST_THREADS
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("column_step.cu")


def column_step(
    models: Models,
    mode: int,
    product: Tensor,
    gain: Tensor,
    row_grams: Tensor | None,
    rule: Rule,
    plans: tuple[Plan, update_config.Plan],
) -> None:
    (count, rank, size), (plan, finish) = product.shape, plans
    factor, weights, grams = models.factors[mode], models.weights, models.grams
    scaled, row_gains = weights.new_empty(count, rank, size), weights.new_empty(count, size)
    module = rtc.module(
        _SOURCE,
        finish.spec,
        REAL=rtc.C_TYPES[factor.dtype],
        KIND=rule.kind,
        SPILT=int(plan.spilt > 0),
        PLANES=PLANES,
        LARGEST_RANK=LARGEST_RANK,
        LEAST_CURVATURE=LEAST_CURVATURE,
        TRACE=TRACE,
        TINY=TINY,
    )
    normals, gram_count = (0, 1) if row_grams is None else (row_grams, row_grams.shape[1])
    penalties = 0 if models.penalties is None else models.penalties
    arrivals = weights.new_zeros(count, dtype=torch.int32) if plan.spilt else 0
    module.launch(
        "step_columns",
        (count, plan.blocks),
        (plan.threads,),
        *(product, factor, weights, grams, normals, penalties, models.controls),
        *(arrivals, weights.new_empty(count * plan.spilt // 8), scaled, row_gains),
        *(size, rank, gram_count, len(grams), mode, int(rule.bounded), models.ridge, rule.strength),
        shared=plan.shared,
        cooperative=plan.spilt > 0 and plan.blocks > 1,
    )
    normalise(scaled, (factor, weights, grams[mode]), finish, row_gains, gain)
    if rule.kind != UNIMODAL:
        assert models.penalties is not None
        arguments = (factor, weights, models.penalties[mode], gain, size, rank, rule.strength)
        module.launch("penalise", (count,), (MOST_THREADS,), *arguments)
