from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.als_update import config as update_config
from warpfit.ops.als_update.gpu import normalise
from warpfit.ops.als_update.models import TRACE, Models
from warpfit.ops.column_step import config
from warpfit.ops.column_step.rule import LEAST_CURVATURE, UNIMODAL, Rule
from warpfit.ops.row_step.config import TINY
from warpfit.ops.tiling import MOST_THREADS
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_module = partial(
    rtc.module,
    Path(__file__).with_name("column_step.cu"),
    PLANES=config.PLANES,
    LARGEST_RANK=config.LARGEST_RANK,
    LEAST_CURVATURE=LEAST_CURVATURE,
    TRACE=TRACE,
    TINY=TINY,
)


def column_step(
    models: Models,
    mode: int,
    product: Tensor,
    gain: Tensor,
    row_grams: Tensor | None,
    rule: Rule,
    spec: DeviceSpec,
) -> None:
    (count, rank, size), is_unimodal = product.shape, rule.kind == UNIMODAL
    factor, weights, grams = models.factors[mode], models.weights, models.grams
    scaled, row_gains = weights.new_empty(count, rank, size), weights.new_empty(count, size)
    pools = weights.new_empty(count * is_unimodal, rank, size + 1, 2, dtype=torch.int32)
    normals, gram_count = (0, 1) if row_grams is None else (row_grams, row_grams.shape[1])
    penalties = 0 if models.penalties is None else models.penalties
    for searches in (True, False) if is_unimodal else (False,):
        crews = count * rank if searches else count
        plan, real = (
            config.plan(rule.kind, searches, crews, rank, size, spec),
            rtc.C_TYPES[factor.dtype],
        )
        module = _module(
            spec, REAL=real, KIND=rule.kind, SEARCH=int(searches), SPILT=int(plan.spilt > 0)
        )
        arrivals = weights.new_zeros(crews, dtype=torch.int32) if plan.spilt else 0
        module.launch(
            "step_columns",
            (crews, plan.blocks),
            (plan.threads,),
            *(product, factor, weights, grams, normals, penalties, models.controls, arrivals),
            *(
                weights.new_empty(crews * plan.spilt // 8),
                pools,
                scaled,
                row_gains,
                count,
                size,
                rank,
            ),
            *(gram_count, len(grams), mode, int(rule.bounded), models.ridge, rule.strength),
            shared=plan.shared,
            cooperative=plan.spilt > 0 and plan.blocks > 1,
        )
    finish = update_config.plan(count, rank, size, spec)
    normalise(scaled, (factor, weights, grams[mode]), finish, row_gains, gain)
    if not is_unimodal:
        assert models.penalties is not None
        arguments = (factor, weights, models.penalties[mode], gain, size, rank, rule.strength)
        module.launch("penalise", (count,), (MOST_THREADS,), *arguments)
