"""Compile `.cu` files with NVRTC, keep the binaries on disk, and launch their kernels.

Kernels are `extern "C"` and header-free. Their scalars are `long long` or `double`, which is
how `cuda.core` passes Python's int and float.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import torch
from cuda.bindings import driver
from cuda.core import (
    Device,
    Kernel,
    LaunchConfig,
    ObjectCode,
    Program,
    ProgramOptions,
    Stream,
    launch,
)
from cuda.core.utils import FileStreamProgramCache

C_TYPES = {torch.float32: "float", torch.float64: "double"}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[tuple[int, int], Stream] = {}


_this_thread = _Thread()


@dataclass(frozen=True, eq=False)
class Module:
    """A source file with values for its macros. Get one from `module`, which shares them."""

    source: Path
    capability: int
    macros: dict[str, object]

    def launch(
        self,
        name: str,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        *arguments: torch.Tensor | int | float,
        shared: int = 0,
    ) -> None:
        """Run a kernel on PyTorch's current stream, with `shared` bytes of dynamic memory."""
        run = launcher(self, name, grid, block, shared, torch.cuda.current_device())
        run(*[a if isinstance(a, (int, float)) else a.data_ptr() for a in arguments])


@cache
def module(source: Path, capability: int, **macros: object) -> Module:
    return Module(source, capability, macros)


@lru_cache(maxsize=4096)
def launcher(
    module: Module,
    name: str,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    shared: int,
    device: int,
) -> Callable[..., None]:
    """A launch with all prepared but its arguments: addresses and scalars."""
    kernel = _load(module, name, shared, device)
    config = LaunchConfig(grid=grid, block=block, shmem_size=shared)

    def run(*arguments: int | float) -> None:
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                return run(*arguments)
        handle = torch._C._cuda_getCurrentRawStream(device)
        stream = _this_thread.streams.get((device, handle)) or _wrap_stream(device, handle)
        return launch(stream, config, kernel, *arguments)

    return run


def _wrap_stream(device: int, handle: int) -> Stream:
    # A thread for which PyTorch has not yet called CUDA has no context.
    Device(device).set_current()
    return _this_thread.streams.setdefault((device, handle), Stream.from_handle(handle))


@cache
def compile_module(module: Module) -> ObjectCode:
    options = ProgramOptions(
        name=module.source.name,
        arch="sm_90a" if module.capability == 90 else f"sm_{module.capability}",  # for wgmma
        std="c++17",
        define_macro=[(name, str(value)) for name, value in module.macros.items()],
    )
    program = Program(module.source.read_text(encoding="utf-8"), "c++", options)
    return program.compile("cubin", cache=FileStreamProgramCache())


@cache
def _load(module: Module, name: str, shared: int, device: int) -> Kernel:
    kernel = compile_module(module).get_kernel(name)
    if shared:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        (status,) = driver.cuKernelSetAttribute(limit, shared, kernel.handle, device)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} cannot have {shared} bytes of shared memory: {status!r}")
    return kernel
