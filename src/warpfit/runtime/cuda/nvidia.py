"""NVIDIA's side of `rtc.py`: NVRTC, and the CUDA driver."""

from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver
from cuda.core import Device, Kernel, ObjectCode, Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache

from warpfit.runtime.notice import compiling

if TYPE_CHECKING:
    from warpfit.runtime.cuda.rtc import Module


class _DiskCache(FileStreamProgramCache):  # type: ignore[misc]
    def __getitem__(self, key: Any) -> bytes:
        try:
            return super().__getitem__(key)
        except OSError:  # another user's entry
            raise KeyError(key) from None

    def __setitem__(self, key: Any, value: Any) -> None:
        compiling()  # the first of a job's several kernels takes under a second
        with suppress(OSError):  # a folder that is full or read-only only costs time
            super().__setitem__(key, value)


def _disk_cache() -> _DiskCache | None:
    try:
        return _DiskCache()
    except (OSError, RuntimeError):  # the second, if the user has no home
        compiling()
        return None


def target_of(capability: int) -> tuple[str, str]:
    """The architecture, and the kind of code."""
    return "sm_90a" if capability == 90 else f"sm_{capability}", "cubin"  # 90a has wgmma


@cache
def compile_module(module: "Module") -> ObjectCode:
    architecture, kind = target_of(module.spec.capability)
    options = ProgramOptions(
        name=module.source.name,
        arch=architecture,
        std="c++17",
        define_macro=[(name, str(value)) for name, value in module.macros.items()],
    )
    return Program(module.text, "c++", options).compile(kind, cache=_disk_cache())


def checked(result: tuple[Any, ...], action: str) -> Any:
    """The value of a driver call that succeeded."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA could not {action}: {result[0]!r}")
    return result[-1]


def enter(device: int) -> None:
    """A thread has no context until it first calls CUDA."""
    Device(device).set_current()


@cache
def _kernel(module: "Module", name: str) -> Kernel:
    """It must be kept for as long as its functions are used."""
    return compile_module(module).get_kernel(name)


_shared_limits: dict[tuple["Module", str, int], int] = {}


def load(module: "Module", name: str, shared: int, device: int) -> Any:
    """The driver's function for a kernel on `device`, with room for `shared` bytes."""
    enter(device)
    kernel = _kernel(module, name)
    if shared > _shared_limits.get((module, name, device), 0):  # never lower it
        _shared_limits[module, name, device] = shared
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        result = driver.cuKernelSetAttribute(limit, shared, kernel.handle, device)
        checked(result, f"give {name} {shared} bytes of shared memory")
    return checked(driver.cuKernelGetFunction(kernel.handle), f"load {name}")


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


def launch(
    name: str,
    setting: tuple[Any, ...],
    stream: int,
    table: int,
    pdl: bool = False,
    cooperative: bool = False,
) -> None:
    """`setting` is the function, the grid, the block and the shared memory.

    It calls the driver itself, which takes less of the host's time than `cuda.core.launch`.
    """
    if pdl:
        result = driver.cuLaunchKernelEx(_pdl_config(*setting[1:], stream), setting[0], table, 0)
    elif cooperative:
        result = driver.cuLaunchCooperativeKernel(*setting, stream, table)
    else:
        result = driver.cuLaunchKernel(*setting, stream, table, 0)
    if result[0]:
        checked(result, f"launch {name}")


def clear(address: int, size: int, stream: int) -> None:
    checked(driver.cuMemsetD8Async(address, 0, size, stream), "clear memory")
