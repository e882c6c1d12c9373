from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("online_map.cu")
_WARPS = 8


def online_map(
    units: Tensor, places: Tensor, x: Tensor, schedule: Tensor, spec: DeviceSpec
) -> None:
    module = rtc.module(_SOURCE, spec, REAL=rtc.C_TYPES[x.dtype], WARPS=_WARPS)
    winners, arrivals = x.new_full((len(x),), -1, dtype=torch.int64), x.new_zeros(1)
    module.launch(
        "online_map",
        (min(ceil_div(len(units), _WARPS), spec.multiprocessors),),
        (spec.warp * _WARPS,),
        *(units, places, x, schedule, winners, arrivals),
        *(len(units), len(x), x.shape[1]),
        cooperative=True,
    )
