from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.core_step.config import SIZE_BITS, STEPS, threads
from warpfit.ops.multilinear import Matrices
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("core_step.cu")


def core_step(core: Tensor, gradient: Tensor, normals: Matrices, spec: DeviceSpec) -> Tensor:
    matrices = [
        torch.eye(size, dtype=core.dtype, device=core.device) if normal is None else normal
        for size, normal in zip(core.shape, normals, strict=True)
    ]
    sizes = sum(size << SIZE_BITS * mode for mode, size in enumerate(core.shape))
    work = core.new_empty(4, *core.shape)
    rtc.module(_SOURCE, spec, STEPS=STEPS, SIZE_BITS=SIZE_BITS).launch(
        "core_step",
        (1,),
        (threads(core.numel(), spec.warp),),
        *(
            core.contiguous(),
            gradient.contiguous(),
            torch.cat([m.flatten() for m in matrices]),
            work,
        ),
        *(core.numel(), sizes),
    )
    return work[0]
