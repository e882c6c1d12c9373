"""What a device can do, and which one runs a job. No other module asks PyTorch about that.

PyTorch calls AMD's GPUs "cuda" too, and runs on NVIDIA GPUs that our kernels do not.
"""

import math
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from warpfit.runtime.warning import warn

KERNEL_DTYPES = (torch.float32, torch.float64)
# The multiplications that one core makes in the two seconds that it takes to wake a GPU and load
# its kernels. It is a constant, so that a job goes to the same device every time.
GPU_START_UP_WORK = 2e10
_QUICK_FLOAT64 = (60, 70, 80, 90, 100)  # the compute capabilities of data-centre GPUs
_AMD_SHARED_MEMORY = 64 << 10  # on all of them, at least

_chosen: ContextVar[list[torch.device]] = ContextVar("chosen")


@dataclass(frozen=True)
class DeviceSpec:
    """A GPU as its planners see it. They never query the device."""

    capability: int  # 90 for compute capability 9.0, and 0 for AMD
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may use
    warp: int = 32  # lanes; AMD says wavefront
    gfx: str = ""  # AMD's architecture, such as "gfx90a:sramecc+:xnack-"

    @property
    def tensor_cores(self) -> bool:
        """Whether it has those that our kernels use."""
        return self.capability >= 80

    def slowdown(self, itemsize: int) -> int:
        """Of arithmetic, beside float32. Only data-centre GPUs are quick in float64."""
        quick = self.warp == 64 if self.gfx else self.capability in _QUICK_FLOAT64
        return 32 if itemsize == 8 and not quick else 1


Card = DeviceSpec  # the name that released pickles of SpGEMMPlan hold


@dataclass(frozen=True)
class Platform:
    """A device, with the software that this machine has for it."""

    spec: DeviceSpec | None = None  # for any GPU
    bindings: bool = False  # whether NVIDIA's are there, to capture graphs and to pin arrays
    obstacle: str = "needs a GPU"  # why it runs none of our kernels, or nothing if it does


def is_gpu(device: torch.device) -> bool:
    """Whether it has memory of its own, streams and events, as `torch.cuda` serves them."""
    return device.type == "cuda"


def _is_installed(module: str) -> bool:
    return all(find_spec(name) for name in (module.partition(".")[0], module))


@cache
def platform_of(device: torch.device) -> Platform:
    if not is_gpu(device):
        return Platform()
    found, linux = torch.cuda.get_device_properties(device), sys.platform == "linux"
    size = found.multi_processor_count
    if torch.version.hip:
        spec = DeviceSpec(0, size, _AMD_SHARED_MEMORY, found.warp_size, found.gcnArchName)
    else:
        shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
        spec = DeviceSpec(10 * found.major + found.minor, size, shared_memory)
    bindings = linux and not spec.gfx and all(map(_is_installed, ("cuda.core", "cuda.bindings")))
    obstacles = {
        "is turned off by WARPFIT_KERNELS": os.environ.get("WARPFIT_KERNELS") == "off",
        "needs Linux": not linux,
        "needs an NVIDIA GPU from Ampere on": not (spec.gfx or spec.tensor_cores),
        "needs the packages cuda-core and cuda-bindings": not (spec.gfx or bindings),
    }
    return Platform(spec, bindings, next((cause for cause, met in obstacles.items() if met), ""))


def spec_of(device: torch.device) -> DeviceSpec | None:
    """The GPU behind `device`, if it runs our CUDA C++. `ops/dispatch.py` says which kernels."""
    platform = platform_of(device)
    return None if platform.obstacle else platform.spec


def has_bindings(device: torch.device) -> bool:
    return platform_of(device).bindings


def has_graph_pools() -> bool:
    """Whether PyTorch's allocator can keep memory for a CUDA graph. cudaMallocAsync cannot."""
    return torch.cuda.get_allocator_backend() == "native"


def has_slow_float64(device: torch.device) -> bool:
    spec = platform_of(device).spec
    return spec is not None and spec.slowdown(8) > 1


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


@cache
def triton_obstacle() -> str:
    """Why Triton cannot run here, or nothing. It builds a C extension to launch its kernels."""
    if not _is_installed("triton"):
        return "needs Triton (pip install triton)"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "needs a C compiler (on Debian: apt install gcc libc6-dev)"
    # Debian's default scheme names a folder under /usr/local, where Triton does not look.
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "needs Python.h (on Debian: apt install python3-dev)"
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        return "needs a folder to write in (set TMPDIR)"
    return ""


@cache
def _lacks_code(device: torch.device) -> str:
    """Why this build of PyTorch cannot run on a GPU, or nothing."""
    built = torch.cuda.get_arch_list()
    if torch.version.hip:
        kind = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        runs = any(re.search(rf"^{kind}\b|generic|spirv", name) for name in built)
    else:
        major, minor = torch.cuda.get_device_capability(device)
        kind = f"compute capability {major}.{minor}"
        # Machine code runs within its generation, and PTX on any later GPU.
        runs = any(
            (int(built_major), int(built_minor)) <= (major, minor)
            and (form == "compute" or int(built_major) == major)
            for form, built_major, built_minor in re.findall(r"([a-z]+)_(\d+)(\d)", " ".join(built))
        )
    if runs or not built:
        return ""
    name = torch.cuda.get_device_name(device)
    return f"this build of PyTorch has no code for the {name} ({kind}). Install one that has"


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
    if requested != "auto":
        device = _checked(requested)
    elif home is None:
        device = _checked(
            "cuda" if work > GPU_START_UP_WORK and torch.cuda.is_available() else "cpu"
        )
    else:  # solvers need float64, which Apple GPUs lack
        device = _checked(home if is_gpu(home) else "cpu")
    if is_gpu(device) and (problem := _lacks_code(device)):
        if requested != "auto":
            raise ValueError(f"{problem}, or use device='cpu'")
        warn(f"{problem}. Until then, jobs run on the CPU")
        device = torch.device("cpu")
    _chosen.get([]).append(device)
    return device


def is_present(device: str | torch.device) -> bool:
    """False for a GPU that this machine lacks, such as one that a saved model names."""
    kind, _, index = str(device).partition(":")
    return kind != "cuda" or int(index or 0) < torch.cuda.device_count()


def _checked(requested: str | torch.device) -> torch.device:
    unknown = f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {requested!r}"
    try:
        device = torch.device(requested)
    except (RuntimeError, TypeError):
        raise ValueError(unknown) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if not is_gpu(device):
        raise ValueError(unknown)
    if not is_present(device):
        raise ValueError(
            f"device '{device}' is not available: PyTorch sees {torch.cuda.device_count()} GPUs. "
            "Use 'auto' or 'cpu'"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
