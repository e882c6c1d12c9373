from collections.abc import Callable
from pathlib import Path

import torch

from warpfit.ops.ger.config import Plan
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("ger.cu")


def prepare(plan: Plan, dtype: torch.dtype, device: torch.device) -> Callable[..., None]:
    """A launch that takes the addresses of a and of the vectors across and along it, and alpha."""
    lines = plan.lines
    vectors = lines.length // plan.vector
    total = lines.number * vectors
    module = rtc.module(
        _SOURCE,
        plan.spec,
        REAL=rtc.C_TYPES[dtype],
        COUNTER="unsigned" if total < 2**31 else "Index",
        VECTOR=plan.vector,
        THREADS=plan.threads,
        UNROLL=plan.unroll,
    )
    grid = (ceil_div(total, plan.threads * plan.unroll),)
    launch = rtc.launcher(module, "ger", grid, (plan.threads,), 0, device.index)
    return lambda *arguments: launch(*arguments, total, vectors, lines.stride, lines.step)
