from pathlib import Path

from torch import Tensor

from warpfit.ops.als_update.config import SIDE, Plan
from warpfit.ops.als_update.models import VANISHED, Models
from warpfit.runtime.nvrtc import C_TYPES, Module

_SOURCE = Path(__file__).with_name("als_update.cu")


def als_update(models: Models, mode: int, product: Tensor, gain: Tensor, plan: Plan) -> None:
    count, rank, size = product.shape
    factor, weights, grams = models.factors[mode], models.weights, models.grams
    macros = {
        "REAL": C_TYPES[factor.dtype],
        "SIDE": SIDE,
        "PADDED": plan.padded_rank,
        "VANISHED": VANISHED,
    }
    module = Module(_SOURCE, plan.capability, tuple(macros.items()))
    block = (SIDE, SIDE)
    matrices = weights.new_empty(count, 2, plan.padded_rank, plan.padded_rank)
    scaled = weights.new_empty(count, rank, size)
    gram_parts = weights.new_empty(count, plan.blocks, rank, rank)
    gain_parts = weights.new_empty(count, plan.blocks)

    module.launch(
        "invert",
        (count,),
        block,
        *(grams, matrices),
        *(len(grams), mode, rank, models.ridge, models.damping),
    )
    module.launch(
        "step",
        (count, plan.blocks),
        block,
        *(product, factor, weights, matrices, models.relaxation),
        *(scaled, gram_parts, gain_parts),
        *(rank, size, models.damping),
    )
    module.launch(
        "normalise",
        (count * rank, plan.chunks),
        block,
        *(scaled, gram_parts, gain_parts),
        *(factor, weights, grams[mode], gain),
        *(rank, size, plan.blocks),
    )
