from pathlib import Path

from torch import Tensor

from warpfit.ops.als_update.config import SIDE, Plan
from warpfit.ops.als_update.models import VANISHED, Models
from warpfit.runtime import nvrtc

_SOURCE = Path(__file__).with_name("als_update.cu")


def als_update(models: Models, mode: int, product: Tensor, gain: Tensor, plan: Plan) -> None:
    count, rank, size = product.shape
    factor, weights, grams = models.factors[mode], models.weights, models.grams
    module = nvrtc.module(
        _SOURCE,
        plan.capability,
        REAL=nvrtc.C_TYPES[factor.dtype],
        SIDE=SIDE,
        PADDED=plan.padded_rank,
        VANISHED=VANISHED,
        SPILL=int(plan.spill),
    )
    block = (SIDE, SIDE)
    spill = weights.new_empty(plan.spill * count, plan.blocks, 2, plan.padded_rank**2)
    scaled = weights.new_empty(count, rank, size)
    gram_parts = weights.new_empty(count, plan.blocks, rank, rank)
    gain_parts = weights.new_empty(count, plan.blocks)

    module.launch(
        "step",
        (count, plan.blocks),
        block,
        *(product, factor, weights, grams, models.controls),
        *(spill, scaled, gram_parts, gain_parts),
        *(len(grams), mode, rank, size, models.ridge),
    )
    module.launch(
        "normalise",
        (count * rank, plan.chunks),
        block,
        *(scaled, gram_parts, gain_parts),
        *(factor, weights, grams[mode], gain),
        *(rank, size, plan.blocks),
    )
