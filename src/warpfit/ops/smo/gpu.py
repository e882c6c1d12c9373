from pathlib import Path

from torch import Tensor

from warpfit.ops.smo.duals import FLAT, LARGEST_SET, SHRINKAGE, STEPS_EACH, Duals, SetMatrices
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("smo.cu")
_EACH = 2


def solve_sets(
    duals: Duals, sets: Tensor, matrices: SetMatrices, tol: float, most_steps: int, spec: DeviceSpec
) -> Tensor:
    problems, size = sets.shape
    macros = {"EACH": _EACH, "LARGEST_SET": LARGEST_SET, "SHRINKAGE": SHRINKAGE, "FLAT": FLAT}
    module = rtc.module(_SOURCE, spec, REAL=rtc.C_TYPES[matrices.cells.dtype], **macros)
    changes = duals.beta.new_empty(sets.shape)
    module.launch(
        "solve_sets",
        (problems,),
        (spec.warp * ceil_div(size, spec.warp * _EACH),),
        *(0 if part is None else part for part in matrices),
        *(sets, duals.beta, duals.gradient, duals.low, duals.high, duals.steps, changes),
        *(matrices.cells.shape[1], size, duals.beta.shape[1], most_steps, STEPS_EACH * size, tol),
    )
    return changes
