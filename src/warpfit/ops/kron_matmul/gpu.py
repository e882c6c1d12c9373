from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.kron_matmul.config import ONE_SAMPLE_THREADS, THREADS, Plan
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


def one_sample(
    plan: tuple[int, int],
    shape: Sequence[int],
    ranks: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    spec: DeviceSpec,
) -> Callable[..., None]:
    """It takes the addresses of x, the core, the factors, the bias and the result."""
    module = rtc.module(
        _SOURCE.with_name("one_sample.cu"),
        spec,
        REAL=rtc.C_TYPES[dtype],
        **dict(zip("MNPQABCD", (*shape, *ranks), strict=True)),
        TALL=4,
        BLOCK=ONE_SAMPLE_THREADS,
        PREFETCH=128,
    )
    (blocks, shared), index = plan, device.index
    launch = rtc.launcher(module, "one_sample", (blocks,), (ONE_SAMPLE_THREADS,), shared, index)
    workspaces: dict[int, Tensor] = {}  # by stream, whose launches never overlap

    def run(*addresses: int) -> None:
        stream = torch._C._cuda_getCurrentRawStream(index)
        if (workspace := workspaces.get(stream)) is None:
            workspace = torch.zeros(1 + ranks[2] * ranks[3], dtype=dtype, device=device)
            workspaces[stream] = workspace
        arrivals = workspace.data_ptr()
        launch(*addresses, arrivals + dtype.itemsize, arrivals)

    return run
