from pathlib import Path

from torch import Tensor

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import nvrtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("nnls.cu")
_WARPS = 4


def nnls(*arrays: Tensor, passes: int, settled: float, spec: DeviceSpec) -> Tensor:
    normal, slope = arrays[:2]
    models, rows, rank = slope.shape
    span = ceil_div(rank, 32)
    module = nvrtc.module(_SOURCE, spec.capability, SPAN=span, WARPS=_WARPS)
    step = slope.new_empty(slope.shape)
    sizes = (models * rows, rows // normal.shape[1], rank, passes, settled)
    module.launch("nnls", (ceil_div(sizes[0], _WARPS),), (32 * _WARPS,), *arrays, step, *sizes)
    return step
