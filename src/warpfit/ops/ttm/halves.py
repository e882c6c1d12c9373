import math
from pathlib import Path

from torch import Tensor

from warpfit.ops.tiling import ceil_div
from warpfit.ops.ttm.config import HalvesPlan
from warpfit.runtime.nvrtc import Module

_SOURCE = Path(__file__).with_name("halves.cu")

# Values are scaled to just under float16's largest, which leaves the low halves most room.
_RANGE = 2.0**15


def ttm(x: Tensor, matrix: Tensor, out: Tensor, peak: float, plan: HalvesPlan) -> None:
    before, depth, after = x.shape
    rows, columns = before * after, len(matrix)
    macros = {
        "ROWS": plan.rows,
        "COLUMNS": plan.columns,
        "DEPTH": plan.depth,
        "STAGES": plan.stages,
        "VECTOR": plan.vector,
        "DEPTH_LAST": int(after == 1),
        "LOW_HALVES": int(plan.low_halves),
        "RESIDENT": plan.resident,
        "PREFETCH": f'"{plan.prefetch}"',
    }
    module = Module(_SOURCE, plan.capability, tuple(macros.items()))
    block = (plan.rows,)
    column_tiles = ceil_div(columns, plan.columns)
    padded_depth = ceil_div(depth, plan.depth) * plan.depth
    packed = matrix.new_empty(column_tiles, padded_depth * plan.columns)
    x_scale = math.ldexp(_RANGE, -math.frexp(peak)[1])

    module.launch(
        "pack",
        (ceil_div(packed.shape[1] // 4, plan.rows), column_tiles),
        block,
        *(matrix, packed),
        *(columns, depth, *matrix.stride(), padded_depth // 16, _RANGE),
    )
    module.launch(
        "contract",
        (ceil_div(rows, plan.rows) * column_tiles, len(out)),
        block,
        *(x, packed, out),
        *(rows, columns, depth, after, out.shape[3], plan.steps, x_scale, 1 / (x_scale * _RANGE)),
        shared=plan.shared_memory,
    )
