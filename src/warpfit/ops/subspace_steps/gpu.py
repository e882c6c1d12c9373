from pathlib import Path

from torch import Tensor

from warpfit.ops.orthonormalise.config import WIDTH
from warpfit.ops.subspace_steps.reference import Subspace
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("subspace_steps.cu")


def subspace_steps(
    fibres: Tensor, basis: Tensor, steps: int, scale: float, spec: DeviceSpec
) -> Subspace:
    count, size = basis.shape
    number, new = fibres.numel() // size, basis.new_empty
    out = Subspace(new(count, size), fibres.new_empty(count, size), new(count, number), new(2))
    width = WIDTH if 2 * size > WIDTH else WIDTH // 2
    module = rtc.module(_SOURCE, spec, REAL=rtc.C_TYPES[fibres.dtype], WIDTH=width)
    module.launch(
        "iterate", (1,), (spec.warp * count,), fibres, basis, *out, number, size, steps, scale
    )
    return out
