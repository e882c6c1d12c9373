from pathlib import Path

from torch import Tensor

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("gauss_jordan.cu")
_SIDE, _PANEL = 16, 32


def eliminated(matrices: Tensor, shifts: Tensor, triangular: bool, spec: DeviceSpec) -> Tensor:
    count, n, _ = matrices.shape
    module = rtc.module(_SOURCE, spec, SIDE=_SIDE, PANEL=_PANEL)
    panels, turns = ceil_div(n, _PANEL), [matrices.new_empty(matrices.shape) for _ in range(2)]
    root = matrices.new_empty(matrices.shape) if triangular else 0
    for panel in range(panels):
        module.launch(
            "eliminate",
            (count, panels, panels),
            (_SIDE, _SIDE),
            *(matrices, shifts, *turns, root, shifts.stride(0), n, panel),
        )
        turns.reverse()
    return root if isinstance(root, Tensor) else turns[0]
