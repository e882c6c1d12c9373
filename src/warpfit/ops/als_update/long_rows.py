"""The step of a long factor, on the float64 tensor cores. The inverse is given."""

import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.als_update.config import LongPlan
from warpfit.ops.als_update.models import Models
from warpfit.ops.tiles import aligned, tile_count, tile_indices


@triton.jit(do_not_specialize=["rank", "size"])
def _step(
    product: tl.tensor,
    factor: tl.tensor,
    weights: tl.tensor,
    normal: tl.tensor,
    inverse: tl.tensor,
    controls: tl.tensor,
    scaled: tl.tensor,
    gram_parts: tl.tensor,
    gain_parts: tl.tensor,
    rank: tl.tensor,
    size: tl.tensor,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    model, r = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    size = aligned(size, VECTOR)
    relaxation, damping = tl.load(controls + 2 * model), tl.load(controls + 2 * model + 1)
    square, in_square = r[:, None] * rank + r[None, :], (r < rank)[:, None] & (r < rank)[None, :]
    minus_normal = -tl.load(normal + model * rank * rank + square, in_square, 0.0)
    relaxed = relaxation * tl.load(inverse + model * rank * rank + square, in_square, 0.0)
    weight = tl.load(weights + model * rank + r, r < rank, 0.0)[:, None]
    starts = ((model * rank + r) * size)[:, None]

    gram, gains = tl.zeros((PADDED, PADDED), tl.float64), tl.zeros((PADDED, ROWS), tl.float64)
    tiles, programs = tile_count(size, ROWS), tl.num_programs(1)
    for tile in tl.range(tl.program_id(1), tiles, programs, num_stages=STAGES):
        row = tile_indices(tile, ROWS)[None, :]
        inside = (r < rank)[:, None] & (row < size)
        values = tl.load(factor + starts + row, inside, 0.0).to(tl.float64) * weight
        gradient = tl.load(product + starts + row, inside, 0.0).to(tl.float64)
        gradient = tl.dot(minus_normal, values, gradient, "ieee", out_dtype=tl.float64)
        move = tl.dot(relaxed, gradient, None, "ieee", out_dtype=tl.float64)
        gains += move * (gradient * (2 - relaxation) + move * damping)
        values += move
        tl.store(scaled + starts + row, values.to(scaled.dtype.element_ty), inside)
        gram = tl.dot(values, values.T, gram, "ieee", out_dtype=tl.float64)
    part = model * programs + tl.program_id(1)
    tl.store(gram_parts + part * rank * rank + square, gram, in_square)
    tl.store(gain_parts + part, tl.sum(gains))


def step(
    models: Models, mode: int, product: Tensor, normal: Tensor, inverse: Tensor, plan: LongPlan
) -> tuple[Tensor, Tensor, Tensor]:
    """The factor times its weights, in its own type; its Gram matrix; and the gain's parts."""
    count, rank, size = product.shape
    scaled, gains = product.new_empty(product.shape), normal.new_empty(count, plan.programs)
    grams = normal.new_empty(count, plan.programs, rank, rank)
    _step[count, plan.programs](
        *(product, models.factors[mode], models.weights, normal, inverse, models.controls),
        *(scaled, grams, gains, rank, size),
        PADDED=plan.padded_rank,
        ROWS=plan.rows,
        VECTOR=plan.vector,
        STAGES=plan.stages,
        num_warps=plan.warps,
    )
    return scaled, grams.sum(1, keepdim=True), gains
