from collections.abc import Callable
from pathlib import Path

import torch

from warpfit.ops.kron_matmul.config import THREADS, Plan
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("kron_matmul.cu")


def launcher(
    plan: Plan,
    sizes: tuple[int, ...],
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
    spec: DeviceSpec,
) -> Callable[..., None]:
    module = rtc.module(
        _SOURCE,
        spec,
        REAL=rtc.C_TYPES[dtype],
        **dict(zip("MNPQ", sizes, strict=True)),
        BAND=plan.band,
        TALL=plan.tall,
        BLOCK=THREADS,
        PREFETCH=128,
        TRANSPOSED=int(transposed),
    )
    return rtc.launcher(module, "kron_matmul", plan.grid, (THREADS,), plan.shared, device.index)
