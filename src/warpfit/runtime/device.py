"""Which device runs a job, and what the launch planners may know about it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

KERNEL_DTYPES = (torch.float32, torch.float64)
# The multiplications that one core makes in the two seconds that it takes to wake a GPU and load
# its kernels. It is a constant, so that a job goes to the same device every time.
GPU_START_UP_WORK = 2e10

_chosen: ContextVar[list[torch.device]] = ContextVar("chosen")


@dataclass(frozen=True)
class DeviceSpec:
    """A GPU that runs our kernels. Planners see this record and never query the device."""

    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may use

    def slowdown(self, itemsize: int) -> int:
        """Of arithmetic, beside float32. Only data-centre GPUs are quick in float64."""
        return 32 if itemsize == 8 and self.capability not in (80, 90, 100) else 1


Card = DeviceSpec  # the name that released pickles of SpGEMMPlan hold


@cache
def spec_of(device: torch.device) -> DeviceSpec | None:
    """The GPU behind `device`, or None where ops run their PyTorch reference."""
    if device.type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return None
    found = torch.cuda.get_device_properties(device)
    if found.major < 8:
        return None
    shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return DeviceSpec(10 * found.major + found.minor, found.multi_processor_count, shared_memory)


def spec_for(x: torch.Tensor) -> DeviceSpec | None:
    """The GPU whose kernels can work on `x`, if any."""
    return spec_of(x.device) if x.dtype in KERNEL_DTYPES else None


@contextmanager
def noting_devices() -> Iterator[list[torch.device]]:
    """List what `choose_device` returns meanwhile."""
    chosen: list[torch.device] = []
    token = _chosen.set(chosen)
    try:
        yield chosen
    finally:
        _chosen.reset(token)


def choose_device(
    requested: str | torch.device, home: torch.device | None = None, work: float = math.inf
) -> torch.device:
    """Resolve a solver's `device=`. `home` is where the input lives, if it is torch or CuPy.

    `work` estimates the job's multiplications.
    """
    if requested == "auto":
        if home is None:
            requested = "cuda" if work > GPU_START_UP_WORK and torch.cuda.is_available() else "cpu"
        else:  # solvers need float64, which Apple GPUs lack
            requested = home if home.type == "cuda" else "cpu"
    _chosen.get([]).append(device := _checked(requested))
    return device


def _checked(requested: str | torch.device) -> torch.device:
    unknown = f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {requested!r}"
    try:
        device = torch.device(requested)
    except (RuntimeError, TypeError):
        raise ValueError(unknown) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(unknown)
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(
            f"device '{device}' is not available: PyTorch sees {count} GPUs. Use 'auto' or 'cpu'"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
