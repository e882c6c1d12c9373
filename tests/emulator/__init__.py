"""Run the CUDA C++ on the CPU, through the real planners and launchers.

A kernel is built as for HIP, so its inline PTX is not run. The CPU's tensors stand for the GPU's.
"""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.helpers import pretending, without_small_fits
from warpfit.linalg import _calls as linalg_calls
from warpfit.nn import tucker_linear
from warpfit.ops import dispatch
from warpfit.ops.spgemm.kernels import kernels_for
from warpfit.products import blas, gemm, vector
from warpfit.runtime.caches import user_cache
from warpfit.runtime.cuda import hip, rtc
from warpfit.runtime.device import DeviceSpec

_HERE, _OPS = Path(__file__).parent, Path(dispatch.__file__).parent
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


@dataclass(frozen=True)
class _WithoutTensorCores(DeviceSpec):
    tensor_cores = False


# Few multiprocessors make blocks loop, and keep a cooperative launch small.
EMULATED = {
    32: _WithoutTensorCores(capability=90, multiprocessors=3, shared_memory=232448),
    64: DeviceSpec(capability=0, multiprocessors=3, shared_memory=65536, warp=64, gfx="gfx906"),
}

_KERNEL_FLAGS = [
    *("-Og", "-g1", "-fno-strict-aliasing", "-fvisibility=hidden", "-fno-gnu-unique"),
    # With no start-up code or libraries, all of its variables are shared memory.
    *("-nostartfiles", "-nodefaultlibs", "-lm", "-lgcc"),
    "-fsanitize=bounds,alignment,shift-exponent",
]
if SANITIZED:
    _KERNEL_FLAGS += ["-fsanitize=address", "--param=asan-stack=0"]  # it does not know of fibres
    _KERNEL_FLAGS += [
        f"-Wl,--wrap=__asan_report_{access}{size}"
        for access in ("load", "store")
        for size in (1, 2, 4, 8, 16, "_n")
    ]


def _built(text, *flags):
    """The library of a source, which is kept beside it, since errors give its line numbers."""
    headers = [path.read_text() for path in sorted(_HERE.glob("*.h"))]
    name = hashlib.sha256(repr((text, flags, headers)).encode()).hexdigest()[:24]
    library = user_cache() / "warpfit" / "emulator" / f"{name}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        source, output = (library.with_suffix(f".{os.getpid()}.{end}") for end in ("cpp", "so"))
        source.write_text(text)
        command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", f"-I{_HERE}", source, *flags]
        plain = os.environ | {"LD_PRELOAD": ""}
        done = subprocess.run([*command, "-o", output], env=plain, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        source.replace(library.with_suffix(".cpp"))
        output.replace(library)
    return library


@cache
def _scheduler():
    return _built(
        (_HERE / "scheduler.cpp").read_text(), "-O2", "-fcf-protection=none", "-U_FORTIFY_SOURCE"
    )


_sources = {}  # by the address of a kernel


@cache
def _compile(module):
    # The one declaration that no macro can turn into C++.
    dynamic = r"extern __shared__ (\w+) (\w+)\[\];", r"\1* const \2 = (\1*)dynamic_shared;"
    text = hip.definitions(module) + '#include "device.h"\n' + re.sub(*dynamic, module.text)
    for bounds, name in re.findall(r"__global__ void(?: __launch_bounds__\((.*)\))?\n(\w+)", text):
        text += f"EXPORT_KERNEL({name}, {bounds or 1024})\n"
    return _built(text, *_KERNEL_FLAGS, str(_scheduler()))


def _stand_in_for_nvidia(stack):
    """Its driver's calls reach the same scheduler."""
    pytest.importorskip("cuda.core")
    from warpfit.runtime.cuda import nvidia

    def launch(*arguments, cooperative=False):
        hip.launch("a kernel", arguments[:8], *arguments[8:10], cooperative=cooperative)
        return (nvidia.driver.CUresult.CUDA_SUCCESS,)

    def launch_with(config, function, table, extra):
        sizes = [
            getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"
        ]
        return launch(function, *sizes, config.sharedMemBytes, 0, table)

    stack.enter_context(patch.multiple(nvidia, load=hip.load, enter=hip.enter, clear=hip.clear))
    stack.enter_context(
        patch.multiple(
            nvidia.driver,
            cuLaunchKernel=launch,
            cuLaunchKernelEx=launch_with,
            cuLaunchCooperativeKernel=lambda *arguments: launch(*arguments, cooperative=True),
        )
    )


_PREPARED = (gemm._prepare, blas._prepare, vector._prepare_gemv, vector._prepare_ger)
_PREPARED += (linalg_calls._prepare, tucker_linear._kernels, dispatch._passes_trial)


@contextmanager
def _forgetting(*caches):
    """What they hold belongs to one kind of device, or to one text of the kernels."""
    for each in caches:
        each.cache_clear()
    try:
        yield
    finally:
        for each in caches:
            each.cache_clear()


@contextmanager
def edited(source, old, new):
    """Meanwhile, the `.cu` file of that name, with its includes, has a fault."""
    (path,) = _OPS.rglob(source)
    assert rtc.text_of(path).count(old) == 1

    def text(module):
        plain = rtc.text_of(module.source)
        return plain.replace(old, new) if module.source == path else plain

    with patch.object(rtc.Module, "text", property(text)), _forgetting(rtc.module, kernels_for):
        yield


@contextmanager
def emulating(spec):
    """Meanwhile, the CPU is such a GPU, with the portable kernels. It lists their launches."""
    if shutil.which("g++") is None:
        pytest.skip("the emulator needs g++")
    load, launch, launched = hip.load, hip.launch, []

    def checked_load(module, name, shared, device):
        assert shared <= spec.shared_memory
        function = load(module, name, shared, device)
        _sources[function.value] = _compile(module).with_suffix(".cpp")
        return function

    def explained_launch(name, setting, *arguments, **options):
        launched.append(name)
        try:
            launch(name, setting, *arguments, **options)
        except RuntimeError as error:
            lines = ["", *_sources[setting[0].value].read_text().splitlines()]
            for number in re.findall(r"line (\d+)", str(error)):
                error.add_note(f"{number}: {lines[int(number)].strip()}")
            raise

    with ExitStack() as stack:
        for patched in (
            pretending(spec),
            without_small_fits(),
            _forgetting(*_PREPARED),
            patch.multiple(
                hip,
                _library=lambda: ctypes.PyDLL(_scheduler()),  # which runs one launch at a time
                compile_module=lambda module: bytes(_compile(module)),
                load=checked_load,
                launch=explained_launch,
            ),
            patch("torch.cuda.device", lambda index: nullcontext()),
            patch("torch._C._cuda_getDevice", lambda: None, create=True),
            patch("torch._C._cuda_getCurrentRawStream", lambda index: 0, create=True),
        ):
            stack.enter_context(patched)
        if not spec.gfx:
            _stand_in_for_nvidia(stack)
        yield launched
