from pathlib import Path

from torch import Tensor

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("nnls.cu")
_WARPS = 4


def nnls(*arrays: Tensor, passes: int, settled: float, spec: DeviceSpec) -> Tensor:
    normal, gradient = arrays[:2]
    models, rows, rank = gradient.shape
    span = ceil_div(rank, spec.warp)
    module = rtc.module(_SOURCE, spec, SPAN=span, WARPS=_WARPS)
    step = gradient.new_empty(gradient.shape)
    sizes = (models * rows, rows // normal.shape[1], rank, passes, settled)
    module.launch(
        "nnls", (ceil_div(sizes[0], _WARPS),), (spec.warp * _WARPS,), *arrays, step, *sizes
    )
    return step
