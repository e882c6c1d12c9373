"""Compile kernels for a GPU that is not there."""

import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from warpfit.runtime.cuda import nvrtc


@contextmanager
def compile_only(capability):
    """Turn launches into compilations, and yield a list of (cubin, dynamic shared bytes)."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled, run = [], JITFunction.run

    def compile_instead(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled.append((kernel.asm["cubin"], kernel.metadata.shared))

    def compile_module_instead(module, name, grid, block, shared, device, *manner):
        compiled.append((bytes(nvrtc.compile_module(module).code), shared))
        return lambda *arguments: None

    def compile_in_turn(launches, device, *arguments):
        for entry, _ in launches:
            compile_module_instead(entry.module, entry.name, None, None, entry.shared, device)

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "run", compile_instead),
        patch.object(nvrtc, "launcher", compile_module_instead),
        patch.object(nvrtc, "launch_in_turn", compile_in_turn),
        patch("torch._C._cuda_getDevice", lambda: 0),
    ):
        yield compiled


def resources(cubin, folder):
    """{kernel: (registers, bytes of stack)}. A stack means that registers spilled."""
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path])
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", report.decode())
    return {name: (int(registers), int(stack)) for name, registers, stack in found}


def machine_code(cubin, folder):
    """{kernel: its disassembly}."""
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    options = ["--print-code", "--no-dataflow"]  # that analysis is slow, and only adds labels
    text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, *options, path])
    _, *parts = re.split(r"(?m)^\.text\.(\w+):$", text.decode())
    assert parts
    return dict(zip(parts[::2], parts[1::2], strict=True))
