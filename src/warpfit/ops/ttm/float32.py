import math
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from warpfit.ops.observed import Observed
from warpfit.ops.sums import add_parts
from warpfit.ops.tiling import WARP, ceil_div, padded_shared_memory
from warpfit.ops.ttm.config import Float32Plan
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("float32.cu")

# For f16, values are scaled to just under its largest, which leaves the low parts most room.
_F16_RANGE = 2.0**15


@lru_cache(maxsize=1024)
def _module(plan: Float32Plan, depth_last: bool, missing: bool, ones: bool) -> rtc.Module:
    macros = {
        "FORMAT": plan.format,
        "PARTS": plan.parts,
        "ROWS": plan.rows,
        "COLUMNS": plan.columns,
        "STAGES": plan.stages,
        "VECTOR": plan.vector,
        "PREFETCH": plan.prefetch,
        "DEPTH_LAST": int(depth_last),
        "AROUND": int(plan.around),
        "MISSING": int(missing),
        "MASKED": int(plan.masked),
        "ONES": int(ones),
    }
    if plan.wgmma:  # the instruction lists each register, which C++ cannot do for any width
        count = plan.columns // 2
        *sums, a0, a1, a2, a3, b, add = (f"%{i}" for i in range(count + 6))
        macros["WGMMA_OPERANDS"] = f'"{{{",".join(sums)}}},{{{a0},{a1},{a2},{a3}}},{b},{add}"'
        macros["WGMMA_SUMS"] = ",".join(f'"+f"(sums[{i}])' for i in range(count))
    return rtc.module(_SOURCE, plan.spec, **macros)


def ttm(
    x: Tensor,
    matrix: Tensor,
    out: Tensor,
    peak: float,
    plan: Float32Plan,
    observed: Observed | None,
) -> Tensor:
    """`out` takes the splits, whose sum is returned."""
    depth, after = matrix.shape[1], x.shape[2]
    rows = x.numel() // depth
    splits, _, columns, out_after = out.shape
    mask, ones = observed or (None, False)
    module = _module(plan, plan.around or after == 1, observed is not None, ones)
    tiles = ceil_div(depth, plan.depth), ceil_div(columns, plan.columns)
    packed = matrix.new_empty(math.prod(tiles) * plan.packed_bytes // matrix.itemsize)
    x_scale = matrix_scale = 1.0
    if plan.format == "f16":
        x_scale, matrix_scale = math.ldexp(_F16_RANGE, -math.frexp(peak)[1]), _F16_RANGE

    module.launch(
        "pack",
        (math.prod(tiles),),
        (WARP, plan.columns // 8),
        *(matrix, packed),
        *(columns, depth, *matrix.stride(), matrix_scale),
        pdl=True,
    )
    blocks = ceil_div(rows, plan.rows) * tiles[1]
    module.launch(
        "contract",
        (blocks, splits),
        (plan.rows,),
        *(x, 0 if mask is None else mask, packed, out),
        *(rows, columns, depth, after, out_after, plan.steps),
        *(x_scale, 1 / (x_scale * matrix_scale)),
        shared=padded_shared_memory(plan.shared_memory, blocks * splits, plan.spec),
        pdl=True,
    )
    return add_parts(out, plan.spec)
