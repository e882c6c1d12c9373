import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.small_gemm.config import Plan
from warpfit.ops.staging import ELEMENTS, staged_bytes, stride_arguments
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("small_gemm.cu")


def prepare(
    plan: Plan, dtype: torch.dtype, accumulate: bool, scaled: bool, device: torch.device
) -> Callable[..., None]:
    """A launch that takes the three addresses, alpha and beta. If `scaled`, those two are vectors
    in the type of the sums, with an entry for each matrix.
    """
    module = rtc.module(
        _SOURCE,
        plan.spec,
        ELEMENT=ELEMENTS[dtype],
        **{f"{name}_STAGING": s.template for name, s in zip("ABC", plan.operands, strict=True)},
        **{f"{name}_READ": read for name, read in zip("ABC", plan.reads, strict=True)},
        TILE_M=plan.tile[0],
        TILE_N=plan.tile[1],
        GROUP=plan.group,
        THREADS=plan.threads,
        BATCH_AXES=len(plan.batch),
        ACCUMULATE=int(accumulate),
        SCALED=int(scaled),
    )
    grid, swapped = (ceil_div(math.prod(plan.batch), plan.group),), plan.swapped
    shared = staged_bytes(plan.operands, plan.group, dtype.itemsize)
    launch = rtc.launcher(module, "gemm", grid, (plan.threads,), shared, device.index)
    layout = stride_arguments(plan.batch, plan.operands)

    def run(a: int, b: int, c: int, alpha: complex, beta: complex) -> None:
        if swapped:
            a, b = b, a
        launch(a, b, c, alpha.real, alpha.imag, beta.real, beta.imag, 0, 0, 0, 0, *layout)

    def run_scaled(a: int, b: int, c: int, alpha: Tensor, beta: Tensor) -> None:
        each = alpha.data_ptr(), alpha.stride(0), beta.data_ptr(), beta.stride(0)
        launch(*((b, a) if swapped else (a, b)), c, 0, 0, 0, 0, *each, *layout)

    return run_scaled if scaled else run
