"""Compile `.cu` files at run time, and launch their kernels, through `nvidia.py` or `hip.py`.

Kernels are `extern "C"`, and include only files of this package. Their parameters are pointers,
`Index` or `double`.
"""

import ctypes
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from struct import Struct
from struct import error as PackingError
from types import ModuleType
from typing import Any, NamedTuple

import torch

from warpfit.runtime.cpu.threads import for_each
from warpfit.runtime.device import DeviceSpec

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "long long",
}

_MOST_PARAMETERS = 40
_INTEGERS = [Struct(f"{count}q") for count in range(_MOST_PARAMETERS + 1)]
_SCALARS = {"Index": "q", "double": "d"}


def text_of(source: Path) -> str:
    """With its includes written out, so that a disk cache sees a change in any of them."""
    return re.sub(
        r'(?m)^#include "(.+)"$',
        lambda found: text_of(source.parent / found[1]),
        source.read_text(encoding="utf-8"),
    )


@dataclass(frozen=True, eq=False)
class Module:
    """A source file with values for its macros. Get one from `module`, which shares them."""

    source: Path
    spec: DeviceSpec
    macros: dict[str, object]

    @property
    def text(self) -> str:
        return text_of(self.source)

    @cached_property
    def vendor(self) -> ModuleType:
        return import_module(f"warpfit.runtime.cuda.{'hip' if self.spec.gfx else 'nvidia'}")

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
        pdl, device = pdl and self.spec.capability >= 90, torch._C._cuda_getDevice()
        run = launcher(self, name, grid, block, shared, device, pdl, cooperative)
        run(*[a if isinstance(a, (int, float)) else a.data_ptr() for a in arguments])


@cache
def module(source: Path, spec: DeviceSpec, **macros: object) -> Module:
    return Module(source, spec, macros)


def compile_all(modules: Iterable[Module]) -> None:
    """On threads, ahead of their launches."""
    for_each(lambda each: each.vendor.compile_module(each), modules, torch.get_num_threads())


@cache
def parameters_of(source: Path, name: str) -> Struct:
    """What packs a kernel's arguments, as its declaration has them."""
    declared = re.search(rf"__global__.*\n{name}\(([^)]*)\)", source.read_text(encoding="utf-8"))
    assert declared, f"{source.name} has no kernel {name}"
    parameters = declared[1].split(",")
    return Struct("".join("q" if "*" in p else _SCALARS[p.split()[0]] for p in parameters))


_loading = threading.Lock()


@cache
def _load(module: Module, name: str, shared: int, device: int) -> Any:
    with _loading, torch.cuda.device(device):
        return module.vendor.load(module, name, shared, device)


class _Thread(threading.local):
    """Each thread's slots for arguments, and the table of their addresses that the driver reads."""

    def __init__(self) -> None:
        self.slots = (ctypes.c_int64 * _MOST_PARAMETERS)()
        addresses = (ctypes.addressof(self.slots) + 8 * i for i in range(_MOST_PARAMETERS))
        self.table = (ctypes.c_void_p * _MOST_PARAMETERS)(*addresses)
        self.table_address = ctypes.addressof(self.table)
        self.device: int | None = None

    def enter(self, module: Module, device: int) -> None:
        module.vendor.enter(device)
        self.device = device


_thread = _Thread()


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
    """A launch with all prepared but its arguments: addresses and scalars."""
    function = _load(module, name, shared, device)
    setting = (function, *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared)
    pack, launch = parameters_of(module.source, name).pack_into, module.vendor.launch

    def run(*arguments: int | float) -> None:
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                run(*arguments)
            return
        if _thread.device != device:
            _thread.enter(module, device)
        try:
            pack(_thread.slots, 0, *arguments)
        except PackingError as error:
            raise TypeError(f"the kernel {name} cannot take {arguments}: {error}") from None
        stream = torch._C._cuda_getCurrentRawStream(device)
        launch(name, setting, stream, _thread.table_address, pdl, cooperative)

    return run


class Entry(NamedTuple):
    """A kernel with one-dimensional blocks."""

    module: Module
    name: str
    threads: int
    shared: int = 0
    pdl: bool = False


def launch_in_turn(launches: Iterable[tuple[Entry, int]], device: int, *arguments: int) -> None:
    """Run kernels, each with its number of blocks, on the same arguments. `device` is current.

    The arguments are integers that lie side by side, so a kernel may take them as one struct.
    """
    _INTEGERS[len(arguments)].pack_into(_thread.slots, 0, *arguments)
    stream, table = torch._C._cuda_getCurrentRawStream(device), _thread.table_address
    for (module, name, threads, shared, pdl), blocks in launches:
        if _thread.device != device:
            _thread.enter(module, device)
        setting = (_load(module, name, shared, device), blocks, 1, 1, threads, 1, 1, shared)
        module.vendor.launch(name, setting, stream, table, pdl)


def clear(module: Module, device: int, address: int, size: int) -> None:
    """Zero some bytes ahead of `module`'s kernels, in a third of PyTorch's time on the host."""
    if _thread.device != device:
        _thread.enter(module, device)
    module.vendor.clear(address, size, torch._C._cuda_getCurrentRawStream(device))
