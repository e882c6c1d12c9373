"""Compile `.cu` files with NVRTC, keep the binaries on disk, and launch their kernels.

Kernels are `extern "C"` and header-free. Their scalars are `long long` or `double`, which is
how `cuda.core` passes Python's int and float.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import torch
from cuda.bindings import driver
from cuda.core import Kernel, LaunchConfig, ObjectCode, Program, ProgramOptions, Stream, launch
from cuda.core.utils import FileStreamProgramCache

C_TYPES = {torch.float32: "float", torch.float64: "double"}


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
        device = torch.cuda.current_device()
        stream = _stream(torch._C._cuda_getCurrentRawStream(device), device)
        values = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]
        launch(stream, _config(grid, block, shared), _load(self, name, shared, device), *values)


@cache
def module(source: Path, capability: int, **macros: object) -> Module:
    return Module(source, capability, macros)


# Building these objects would take most of a launch's time.
@cache
def _stream(handle: int, device: int) -> Stream:
    return Stream.from_handle(handle)


@lru_cache(maxsize=4096)
def _config(grid: tuple[int, ...], block: tuple[int, ...], shared: int) -> LaunchConfig:
    return LaunchConfig(grid=grid, block=block, shmem_size=shared)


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
