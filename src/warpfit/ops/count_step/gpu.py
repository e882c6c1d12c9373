from pathlib import Path

from torch import Tensor

from warpfit.ops.count_step.config import FARTHEST, GROWING, LEAST, THREADS
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("count_step.cu")


def count_step(
    factor: Tensor,
    previous: Tensor,
    numerator: Tensor,
    denominator: Tensor,
    controls: Tensor,
    spec: DeviceSpec,
) -> None:
    (models, rank, size), dtype = factor.shape, factor.dtype
    limits = {"GROWING": GROWING, "FARTHEST": FARTHEST, "LEAST": LEAST[dtype]}
    rtc.module(_SOURCE, spec, REAL=rtc.C_TYPES[dtype], **limits).launch(
        "count_step",
        (ceil_div(models * size, THREADS),),
        (THREADS,),
        *(factor, previous, numerator, denominator, controls),
        *(models, rank, size, denominator.shape[2]),
    )
