from pathlib import Path

from torch import Tensor

from warpfit.ops.smo.duals import FLAT, LARGEST_SET, SHRINKAGE, STEPS_EACH, Duals
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("smo.cu")
_EACH = 2


def solve_sets(
    duals: Duals, sets: Tensor, kernel: Tensor, tol: float, most_steps: int, spec: DeviceSpec
) -> Tensor:
    problems, size = sets.shape
    macros = {"EACH": _EACH, "LARGEST_SET": LARGEST_SET, "SHRINKAGE": SHRINKAGE, "FLAT": FLAT}
    module = rtc.module(_SOURCE, spec, REAL=rtc.C_TYPES[kernel.dtype], **macros)
    changes = duals.beta.new_empty(sets.shape)
    module.launch(
        "solve_sets",
        (problems,),
        (spec.warp * ceil_div(size, spec.warp * _EACH),),
        *(kernel, sets, duals.beta, duals.gradient, duals.low, duals.high, duals.steps, changes),
        *(size, duals.beta.shape[1], most_steps, STEPS_EACH * size, tol),
    )
    return changes
