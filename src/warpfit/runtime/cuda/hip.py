"""AMD's side of `rtc.py`: hipRTC, and the HIP runtime."""

import hashlib
from contextlib import suppress
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p, create_string_buffer
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

import torch

from warpfit.runtime.caches import user_cache
from warpfit.runtime.notice import compiling

if TYPE_CHECKING:
    from warpfit.runtime.cuda.rtc import Module

_OPTIONS = ("-std=c++17", "-O3", "-Wno-c++11-narrowing")  # NVRTC lets braces narrow too


def _library() -> CDLL:
    """A look-up in it reaches the very HIP runtime and hipRTC that PyTorch uses."""
    return CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_hip.so"))


@cache
def _runtime() -> CDLL:
    runtime = _library()
    setting: list[Any] = [c_void_p, *[c_uint] * 7]  # function, grid, block and shared memory
    runtime.hipModuleLaunchKernel.argtypes = [*setting, c_void_p, c_void_p, c_void_p]
    runtime.hipModuleLaunchCooperativeKernel.argtypes = [*setting, c_void_p, c_void_p]
    runtime.hipMemsetAsync.argtypes = [c_void_p, c_int, c_size_t, c_void_p]
    runtime.hipGetErrorString.restype = c_char_p
    return runtime


def _output(compiler: CDLL, kind: str, program: c_void_p) -> bytes:
    """A program's "Code" or "ProgramLog"."""
    getattr(compiler, f"hiprtcGet{kind}Size")(program, byref(size := c_size_t()))
    getattr(compiler, f"hiprtcGet{kind}")(program, output := create_string_buffer(size.value))
    return output.raw


def _compile(name: str, text: str, options: list[str]) -> bytes:
    compiling()
    compiler, program = _library(), c_void_p()
    listed = (c_char_p * len(options))(*map(str.encode, options))
    try:
        if compiler.hiprtcCreateProgram(
            byref(program), text.encode(), name.encode(), 0, None, None
        ) or compiler.hiprtcCompileProgram(program, len(options), listed):
            log = _output(compiler, "ProgramLog", program).decode(errors="replace")
            raise RuntimeError(f"hipRTC could not compile {name}: {log}")
        return _output(compiler, "Code", program)
    finally:
        compiler.hiprtcDestroyProgram(byref(program))


def definitions(module: "Module") -> str:
    """The lines that go before a module's text."""
    macros = {"WAVEFRONT": module.spec.warp, **module.macros}
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


@cache
def compile_module(module: "Module") -> bytes:
    text = definitions(module) + module.text
    options = [f"--offload-arch={module.spec.gfx}", *_OPTIONS]
    key = hashlib.sha256(repr((torch.version.hip, options, text)).encode()).hexdigest()
    kept = user_cache() / "warpfit" / "hip" / key
    with suppress(OSError):
        return kept.read_bytes()
    code = _compile(module.source.name, text, options)
    with suppress(OSError):  # a folder that is full or read-only only costs time
        kept.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=kept.parent, delete=False) as file:
            file.write(code)
        Path(file.name).replace(kept)
    return code


def _check(status: int, action: str) -> None:
    if status:
        _runtime().hipGetLastError()  # or PyTorch would report it as its next kernel's
        cause = _runtime().hipGetErrorString(status).decode()
        raise RuntimeError(f"HIP could not {action}: {cause}")


def enter(device: int) -> None:
    """HIP needs no context: a call goes to the thread's current device."""


@cache
def _loaded(module: "Module", device: int) -> c_void_p:
    status = _runtime().hipModuleLoadData(byref(loaded := c_void_p()), compile_module(module))
    _check(status, f"load {module.source.name}")
    return loaded


def load(module: "Module", name: str, shared: int, device: int) -> c_void_p:
    """The function for a kernel on `device`, which is current. It may use all shared memory."""
    loaded, function = _loaded(module, device), c_void_p()
    _check(_runtime().hipModuleGetFunction(byref(function), loaded, name.encode()), f"load {name}")
    return function


def launch(
    name: str,
    setting: tuple[Any, ...],
    stream: int,
    table: int,
    pdl: bool = False,
    cooperative: bool = False,
) -> None:
    """As in `nvidia.py`. AMD's GPUs have no `pdl`."""
    if cooperative:
        status = _runtime().hipModuleLaunchCooperativeKernel(*setting, stream, table)
    else:
        status = _runtime().hipModuleLaunchKernel(*setting, stream, table, None)
    _check(status, f"launch {name}")


def clear(address: int, size: int, stream: int) -> None:
    _check(_runtime().hipMemsetAsync(address, 0, size, stream), "clear memory")
