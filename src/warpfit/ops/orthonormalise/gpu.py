from functools import cache
from pathlib import Path

from torch import Tensor

from warpfit.ops.orthonormalise.config import WIDTH
from warpfit.ops.tiling import WARP, ceil_div
from warpfit.runtime.cuda import nvrtc
from warpfit.runtime.device import DeviceSpec


@cache
def _kernel(count: int, capability: int) -> nvrtc.Entry:
    each, most_warps = (1, 32) if count <= 32 else (4, 16)  # so that the rows fit in registers
    source = Path(__file__).with_name("householder.cu")
    module = nvrtc.module(source, capability, WIDTH=WIDTH, ROWS=each, MOST_WARPS=most_warps)
    return nvrtc.Entry(module, "householder", WARP * ceil_div(count, each))


def orthonormalise(rows: Tensor, spec: DeviceSpec) -> Tensor:
    count, size = rows.shape
    blocks, kernel = ceil_div(size, WIDTH), _kernel(count, spec.capability)
    out, reflectors = rows.new_empty(2, count, size)

    def launch(source: int, triangles: int, target: int) -> None:
        arguments = (source, reflectors.data_ptr(), triangles, target, count, size)
        nvrtc.launch_in_turn([(kernel, blocks)], rows.get_device(), *arguments)

    if blocks == 1:
        launch(rows.data_ptr(), 0, out.data_ptr())
    else:
        triangles = rows.new_empty(count, blocks * count)
        launch(rows.data_ptr(), triangles.data_ptr(), 0)
        turned = orthonormalise(triangles, spec)
        launch(0, turned.data_ptr(), out.data_ptr())
    return out
