"""Compile kernels for a GPU that is not there."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.helpers import ALL_GPUS, pretending
from warpfit.ops.dispatch import forcing
from warpfit.runtime.cuda import rtc


def _compile_triton_only(stack, spec, compiled):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{spec.capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", spec.capability, 32),
    )
    run = triton.JITFunction.run

    def compile_instead(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled.append((kernel.asm["cubin"], kernel.metadata.shared))

    # Line numbers and the intermediate files take an eighth of the compiler's time.
    brief = {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}
    stack.enter_context(patch.dict(os.environ, brief))
    stack.enter_context(patch.object(triton.runtime.driver, "_active", driver))
    stack.enter_context(patch.object(triton.JITFunction, "run", compile_instead))


@contextmanager
def compile_only(spec):
    """Turn launches into compilations, and yield a list of (binary, dynamic shared bytes)."""
    compiled = []

    def compile_for(module, shared):
        binary = module.vendor.compile_module(module)
        compiled.append((binary if spec.gfx else bytes(binary.code), shared))

    def launcher(module, name, grid, block, shared, device, *manner):
        compile_for(module, shared)
        return rtc.parameters_of(module.source, name).pack  # which checks the arguments

    def launch_in_turn(launches, device, *arguments):
        for entry, _ in launches:
            compile_for(entry.module, entry.shared)

    with ExitStack() as stack:
        for patched in (
            pretending(spec),
            forcing("kernel"),
            patch.multiple(
                rtc, launcher=launcher, launch_in_turn=launch_in_turn, clear=lambda *_: None
            ),
            patch("torch._C._cuda_getDevice", lambda: 0, create=True),
            patch("torch._C._cuda_getCurrentRawStream", lambda _: 0, create=True),
            patch("warpfit.ops.small_gemm.config._vendor_is_faster", lambda *_: False),
        ):
            stack.enter_context(patched)
        if not spec.gfx:
            _compile_triton_only(stack, spec, compiled)
        yield compiled


def cases_for(gpus, cases, relatives):
    """Each case on each of the `gpus`. With ALL_GPUS=1, on their `relatives` too."""
    return [
        pytest.param(
            gpu,
            launch,
            dtype,
            id=f"{gpu.gfx[:6] or f'sm_{gpu.capability}'}-{launch.__name__}-{dtype}",
        )
        for launch, dtype in cases
        for gpu in gpus + (relatives if ALL_GPUS else [])
    ]


def _nvidia_tool(name, *arguments):
    import triton

    return subprocess.check_output([getattr(triton.knobs.nvidia, name).path, *arguments])


def resources(cubin, folder):
    """{kernel: (registers, bytes of stack)}. A stack means that registers spilled."""
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    report = _nvidia_tool("cuobjdump", "-res-usage", path)
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", report.decode())
    return {name: (int(registers), int(stack)) for name, registers, stack in found}


def machine_code(cubin, folder):
    """{kernel: its disassembly}."""
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    options = ["--print-code", "--no-dataflow"]  # that analysis is slow, and only adds labels
    text = _nvidia_tool("nvdisasm", *options, path)
    _, *parts = re.split(r"(?m)^\.text\.(\w+):$", text.decode())
    assert parts
    return dict(zip(parts[::2], parts[1::2], strict=True))
