from functools import cache
from pathlib import Path

from torch import Tensor

from warpfit.ops.orthonormalise.config import WIDTH
from warpfit.ops.tiling import MOST_THREADS, ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec


@cache
def _kernel(count: int, spec: DeviceSpec) -> rtc.Entry:
    warps = MOST_THREADS // spec.warp
    each, most_warps = (1, warps) if count <= warps else (4, 16)  # so that rows fit in registers
    source = Path(__file__).with_name("householder.cu")
    module = rtc.module(source, spec, WIDTH=WIDTH, ROWS=each, MOST_WARPS=most_warps)
    return rtc.Entry(module, "householder", spec.warp * ceil_div(count, each))


def orthonormalise(rows: Tensor, spec: DeviceSpec) -> Tensor:
    count, size = rows.shape
    blocks, kernel = ceil_div(size, WIDTH), _kernel(count, spec)
    out, reflectors = rows.new_empty(2, count, size)

    def launch(source: int, triangles: int, target: int) -> None:
        arguments = (source, reflectors.data_ptr(), triangles, target, count, size)
        rtc.launch_in_turn([(kernel, blocks)], rows.get_device(), *arguments)

    if blocks == 1:
        launch(rows.data_ptr(), 0, out.data_ptr())
    else:
        triangles = rows.new_empty(count, blocks * count)
        launch(rows.data_ptr(), triangles.data_ptr(), 0)
        turned = orthonormalise(triangles, spec)
        launch(0, turned.data_ptr(), out.data_ptr())
    return out
