from collections.abc import Callable
from pathlib import Path

import torch

from warpfit.ops.sandwich.config import THREADS, Plan
from warpfit.runtime import nvrtc
from warpfit.runtime.device import Card

_SOURCE = Path(__file__).with_name("sandwich.cu")


def launcher(
    plan: Plan,
    sizes: tuple[int, ...],
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
    card: Card,
) -> Callable[..., None]:
    module = nvrtc.module(
        _SOURCE,
        card.capability,
        REAL=nvrtc.C_TYPES[dtype],
        **dict(zip("MNPQ", sizes, strict=True)),
        BAND=plan.band,
        TALL=plan.tall,
        BLOCK=THREADS,
        PREFETCH=128,
        TRANSPOSED=int(transposed),
    )
    return nvrtc.launcher(module, "sandwich", plan.grid, (THREADS,), plan.shared, device.index)
