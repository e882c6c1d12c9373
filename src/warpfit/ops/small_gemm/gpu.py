import math
from collections.abc import Callable
from pathlib import Path

import torch

from warpfit.ops.small_gemm.config import MOST_BATCH_AXES, Plan, Staging
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("small_gemm.cu")
_ELEMENTS = {
    **rtc.C_TYPES,
    torch.complex64: "Complex<float>",
    torch.complex128: "Complex<double>",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
}


def _template_arguments(s: Staging) -> str:
    sizes = (s.lines, s.length, s.pitch, s.spacing, s.copy, s.read)
    return ",".join(str(int(value)) for value in (*sizes, s.packed, s.depth_last, s.conjugated))


def prepare(
    plan: Plan, dtype: torch.dtype, accumulate: bool, device: torch.device
) -> Callable[[int, int, int, complex, complex], None]:
    """A launch that takes the three addresses, alpha and beta."""
    a, b, c = map(_template_arguments, plan.operands)
    module = rtc.module(
        _SOURCE,
        plan.spec,
        ELEMENT=_ELEMENTS[dtype],
        A_STAGING=a,
        B_STAGING=b,
        C_STAGING=c,
        TILE_M=plan.tile[0],
        TILE_N=plan.tile[1],
        GROUP=plan.group,
        THREADS=plan.threads,
        BATCH_AXES=len(plan.batch),
        ACCUMULATE=int(accumulate),
    )
    count, swapped = math.prod(plan.batch), plan.swapped
    grid, shared = (ceil_div(count, plan.group),), plan.shared_memory(dtype.itemsize)
    launch = rtc.launcher(module, "gemm", grid, (plan.threads,), shared, device.index)
    unused = MOST_BATCH_AXES - len(plan.batch)
    sizes = ((1,) * unused + plan.batch)[1:]
    layout = (count, *sizes, *(n for s in plan.operands for n in (0,) * unused + s.strides))

    def run(a: int, b: int, c: int, alpha: complex, beta: complex) -> None:
        if swapped:
            a, b = b, a
        launch(a, b, c, alpha.real, alpha.imag, beta.real, beta.imag, *layout)

    return run
