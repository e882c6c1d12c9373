from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.kron_matmul.config import ONE_SAMPLE_THREADS, THREADS, Plan
from warpfit.runtime.cuda import rtc
from warpfit.runtime.cuda.graph import is_capturing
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
    lead: Sequence[int],
    shape: Sequence[int],
    ranks: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    spec: DeviceSpec,
    for_graphs: Callable[..., Tensor],
) -> Callable[..., Tensor]:
    """Graphs may be replayed side by side, so they cannot share a stream's workspace."""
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
    workspaces: dict[int, tuple[Tensor, int, int]] = {}  # by stream, whose launches never overlap
    result, stream_on = (*lead, shape[2] * shape[3]), torch._C._cuda_getCurrentRawStream

    def run(*parts: Tensor) -> Tensor:
        # The default stream, 0, is never captured.
        if (stream := stream_on(index)) and is_capturing(device):
            return for_graphs(*parts)
        if stream not in workspaces:
            memory = torch.zeros(1 + ranks[2] * ranks[3], dtype=dtype, device=device)
            workspaces[stream] = memory, memory.data_ptr(), memory[1:].data_ptr()
        (_, arrivals, mixed), y = workspaces[stream], parts[0].new_empty(*result)
        bias = parts[6].data_ptr() if len(parts) > 6 else 0
        launch(*map(Tensor.data_ptr, parts[:6]), bias, y.data_ptr(), mixed, arrivals)
        return y

    return run
