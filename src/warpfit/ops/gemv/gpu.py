from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.gemv.config import Plan, plan_second_stage
from warpfit.ops.gemv.reference import ACTIVATIONS
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc

_SOURCE = Path(__file__).with_name("gemv.cu")


def _stage(
    plan: Plan, activation: str, dtype: torch.dtype, device: torch.device
) -> Callable[..., None]:
    """One launch, which takes the addresses of a, x, bias and out. A null x stands for ones."""
    lines = plan.lines
    module = rtc.module(
        _SOURCE,
        plan.spec,
        REAL=rtc.C_TYPES[dtype],
        LINES_ARE_ROWS=int(lines.are_rows),
        VECTOR=plan.vector,
        THREADS=plan.threads,
        LANES=plan.lanes,
        UNROLL=plan.unroll,
        ROWS=plan.rows,
    )
    grid = (plan.blocks, plan.splits)
    launch = rtc.launcher(module, "gemv", grid, (plan.threads,), 0, device.index)
    vectors = lines.length // plan.vector
    # Shares are whole warps' loads, so that each starts on a cache line if the sum does.
    share = plan.spec.warp * ceil_div(
        vectors if lines.are_rows else lines.number, plan.spec.warp * plan.splits
    )
    function = [*ACTIVATIONS].index(activation)
    layout = (lines.number, vectors, lines.stride, lines.step, share, function)
    return lambda a, x, bias, out: launch(a, x, bias, out, *layout)


def prepare(
    plan: Plan, activation: str, dtype: torch.dtype, device: torch.device
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor], None]:
    outputs = plan.lines.number if plan.lines.are_rows else plan.lines.length
    split = plan.splits > 1
    first = _stage(plan, "identity", dtype, device) if split else None
    last = _stage(plan_second_stage(plan, outputs) if split else plan, activation, dtype, device)

    def run(a: Tensor, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        matrix, vector = a.data_ptr(), x.data_ptr()
        if first is not None:
            parts = out.new_empty(plan.splits * outputs)
            first(matrix, vector, 0, parts.data_ptr())
            matrix, vector = parts.data_ptr(), 0
        last(matrix, vector, 0 if bias is None else bias.data_ptr(), out.data_ptr())

    return run
