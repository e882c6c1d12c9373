"""Compile `.cu` files with NVRTC, keep the binaries on disk, and launch their kernels.

Kernels are `extern "C"`, and include only files of this package. Their parameters are
pointers, `long long` or `double`, which take Python's int and float.
"""

import ctypes
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from struct import Struct
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from cuda.core import Device, Kernel, ObjectCode, Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache

from warpfit.runtime.notice import compiling

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "long long",
}

_MOST_PARAMETERS = 32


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
        pdl: bool = False,
        cooperative: bool = False,
    ) -> None:
        """Run a kernel on PyTorch's current stream, with `shared` bytes of dynamic memory.

        ops/include/programmatic_dependent_launch.cuh says what `pdl` asks of the kernel. With
        `cooperative`, all blocks run at once, so they may wait for one another.
        """
        pdl, device = pdl and self.capability >= 90, torch._C._cuda_getDevice()
        run = launcher(self, name, grid, block, shared, device, pdl, cooperative)
        run(*[a if isinstance(a, (int, float)) else a.data_ptr() for a in arguments])


@cache
def module(source: Path, capability: int, **macros: object) -> Module:
    return Module(source, capability, macros)


def _text(source: Path) -> str:
    """With its includes written out, so that the disk cache sees a change in any of them."""
    return re.sub(
        r'(?m)^#include "(.+)"$',
        lambda found: _text(source.parent / found[1]),
        source.read_text(encoding="utf-8"),
    )


class _AnnouncingCache(FileStreamProgramCache):  # type: ignore[misc]
    def __setitem__(self, key: Any, value: Any) -> None:
        compiling()  # the first of a job's several kernels takes under a second
        super().__setitem__(key, value)


@cache
def compile_module(module: Module) -> ObjectCode:
    options = ProgramOptions(
        name=module.source.name,
        arch="sm_90a" if module.capability == 90 else f"sm_{module.capability}",  # for wgmma
        std="c++17",
        define_macro=[(name, str(value)) for name, value in module.macros.items()],
    )
    program = Program(_text(module.source), "c++", options)
    return program.compile("cubin", cache=_AnnouncingCache())


def checked(result: tuple[Any, ...], action: str) -> Any:
    """The value of a driver call that succeeded."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA could not {action}: {result[0]!r}")
    return result[-1]


_shared_limits: dict[tuple[Module, str, int], int] = {}
_loading = threading.Lock()


@cache
def _load(module: Module, name: str, shared: int, device: int) -> tuple[Kernel, Any]:
    """A kernel, which must be kept, and the driver's function for it on `device`."""
    with _loading, torch.cuda.device(device):
        Device(device).set_current()
        kernel = compile_module(module).get_kernel(name)
        if shared > _shared_limits.get((module, name, device), 0):  # never lower it
            _shared_limits[module, name, device] = shared
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            result = driver.cuKernelSetAttribute(limit, shared, kernel.handle, device)
            checked(result, f"give {name} {shared} bytes of shared memory")
        return kernel, checked(driver.cuKernelGetFunction(kernel.handle), f"load {name}")


class _Thread(threading.local):
    """Each thread's slots for arguments, and the table of their addresses that the driver reads."""

    def __init__(self) -> None:
        self.slots = (ctypes.c_int64 * _MOST_PARAMETERS)()
        addresses = (ctypes.addressof(self.slots) + 8 * i for i in range(_MOST_PARAMETERS))
        self.table = (ctypes.c_void_p * _MOST_PARAMETERS)(*addresses)
        self.table_address = ctypes.addressof(self.table)
        self.device: int | None = None

    def enter(self, device: int) -> None:
        """A thread has no context until it first calls CUDA."""
        Device(device).set_current()
        self.device = device


_thread = _Thread()


@lru_cache(maxsize=4096)
def _pdl_config(*setting: int) -> Any:
    """From the grid, the block, the shared memory and the stream."""
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [attribute], 1
    config.gridDimX, config.gridDimY, config.gridDimZ = setting[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = setting[3:6]
    config.sharedMemBytes, config.hStream = setting[6:]
    return config


@lru_cache(maxsize=4096)
def launcher(
    module: Module,
    name: str,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    shared: int,
    device: int,
    pdl: bool = False,
    cooperative: bool = False,
) -> Callable[..., None]:
    """A launch with all prepared but its arguments: addresses and scalars.

    It calls the driver itself, which takes less of the host's time than `cuda.core.launch`.
    """
    _, function = _load(module, name, shared, device)
    setting = (function, *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared)
    packer: Struct | None = None

    def run(*arguments: int | float) -> None:
        nonlocal packer
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                run(*arguments)
            return
        if _thread.device != device:
            _thread.enter(device)
        packer = packer or Struct("".join("d" if isinstance(a, float) else "q" for a in arguments))
        packer.pack_into(_thread.slots, 0, *arguments)
        stream = torch._C._cuda_getCurrentRawStream(device)
        if pdl:
            config = _pdl_config(*setting[1:], stream)
            result = driver.cuLaunchKernelEx(config, function, _thread.table_address, 0)
        elif cooperative:
            result = driver.cuLaunchCooperativeKernel(*setting, stream, _thread.table_address)
        else:
            result = driver.cuLaunchKernel(*setting, stream, _thread.table_address, 0)
        if result[0]:
            checked(result, f"launch {name}")

    return run


class Entry(NamedTuple):
    """A kernel with one-dimensional blocks."""

    module: Module
    name: str
    threads: int
    shared: int = 0


def launch_in_turn(launches: Iterable[tuple[Entry, int]], device: int, *arguments: int) -> None:
    """Run kernels, each with its number of blocks, on the same arguments. `device` is current.

    The arguments lie side by side, so a kernel may take them as one struct.
    """
    if _thread.device != device:
        _thread.enter(device)
    _thread.slots[: len(arguments)] = [*arguments]
    stream, table = torch._C._cuda_getCurrentRawStream(device), _thread.table_address
    for (module, name, threads, shared), blocks in launches:
        _, function = _load(module, name, shared, device)
        result = driver.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, shared, stream, table, 0
        )
        if result[0]:
            checked(result, f"launch {name}")
