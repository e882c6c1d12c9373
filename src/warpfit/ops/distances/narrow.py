"""The searches among short rows, in CUDA C++."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpfit.ops.distances.points import Points
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_THREADS = 128
_HELD_BYTES, _MOST_HELD = 256, 8  # a thread's rows
_TILES = 4


def by_threads(x: Points, y: Points, spec: DeviceSpec) -> Tensor:
    labels, width = x.norms.new_empty(len(x), dtype=torch.int32), x.values.shape[1]
    each = min(_HELD_BYTES // (width * x.norms.itemsize), _MOST_HELD)
    macros = {"REAL": rtc.C_TYPES[x.norms.dtype], "WIDTH": width, "EACH": each, "THREADS": _THREADS}
    rtc.module(Path(__file__).with_name("narrow.cu"), spec, **macros).launch(
        "nearest",
        (ceil_div(len(x), each * _THREADS),),
        (_THREADS,),
        *(x.values, y.values, y.norms, labels, len(x), len(y)),
    )
    return labels


def by_tensor_cores(x: Points, y: Points, spec: DeviceSpec) -> Tensor:
    """Both have high and low parts."""
    labels = x.norms.new_empty(len(x), dtype=torch.int32)
    parts: list[Any] = [x.high, x.low, x.units, y.high, y.low, y.units]
    macros = {"DEPTH": parts[0].shape[1], "TILES": _TILES, "THREADS": _THREADS}
    rtc.module(Path(__file__).with_name("shallow.cu"), spec, **macros).launch(
        "nearest",
        (ceil_div(len(x), 16 * _TILES * _THREADS // spec.warp),),
        (_THREADS,),
        *(*parts, y.norms, labels, len(x), len(y)),
    )
    return labels
