"""The portable kernels build with hipRTC, and fit AMD's GPUs."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch

from tests import launches
from tests.offline import cases_for, compile_only
from warpfit.runtime.cuda import hip, rtc
from warpfit.runtime.device import DeviceSpec

LIBRARIES = Path(sys.prefix, "hip", "lib")
pytestmark = pytest.mark.skipif(
    not (LIBRARIES / "libhiprtc.so").exists(),
    reason="needs hipRTC, which `make test` installs where there is micromamba",
)

MI50 = DeviceSpec(0, 60, 65536, 64, "gfx906:sramecc+:xnack-")
MI250 = DeviceSpec(0, 110, 65536, 64, "gfx90a:sramecc+:xnack-")
MI300 = DeviceSpec(0, 304, 65536, 64, "gfx942:sramecc+:xnack-")
RADEON_7900 = DeviceSpec(0, 48, 65536, 32, "gfx1100")
MOST_SCRATCH = 700  # bytes that a thread spills


@pytest.fixture(autouse=True)
def _hiprtc(monkeypatch):
    monkeypatch.setattr(hip, "_library", lambda: ctypes.CDLL(LIBRARIES / "libhiprtc.so"))


def recorded(code, field):
    """A number of each kernel, from the MessagePack in a code object's notes."""
    numbers = re.findall(rb"(?s)\.%b([\0-\x7f]|\xcc.|\xcd..|\xce....)" % field.encode(), code)
    assert numbers
    return [int.from_bytes(number[1:] or number) for number in numbers]


def assert_fits(code, shared, spec):
    assert {*recorded(code, "wavefront_size")} == {spec.warp}
    assert max(recorded(code, "group_segment_fixed_size")) + shared <= spec.shared_memory
    assert max(recorded(code, "private_segment_fixed_size")) <= MOST_SCRATCH


@pytest.mark.parametrize(
    ("spec", "launch", "dtype"), cases_for([MI50], launches.PORTABLE, relatives=[MI250, MI300])
)
def test_kernels_build(spec, launch, dtype):
    with compile_only(spec) as compiled:
        launch(dtype)
    assert compiled
    for code, shared in compiled:
        assert_fits(code, shared, spec)


@pytest.mark.parametrize(
    ("spec", "dtype", "index"),
    [
        (MI50, torch.float64, torch.int32),
        (MI250, torch.complex128, torch.int64),
        (MI300, torch.float32, torch.int64),
        (RADEON_7900, torch.int64, torch.int32),
    ],
)
def test_sparse_kernels_build(spec, dtype, index):
    for entry in launches.sparse_entries(dtype, index, spec):
        assert_fits(hip.compile_module(entry.module), entry.shared, spec)


def test_a_compiler_error_is_raised_with_its_log(tmp_path):
    (source := tmp_path / "bad.cu").write_text("__global__ void bad() { unknown(); }")
    with pytest.raises(RuntimeError, match=r"(?s)could not compile bad\.cu.*unknown"):
        hip.compile_module(rtc.module(source, MI50))


def test_binaries_are_kept_on_disk_if_there_is_a_place(tmp_path, monkeypatch):
    (source := tmp_path / "empty.cu").write_text('extern "C" __global__ void empty() {}')
    build, module = hip.compile_module.__wrapped__, rtc.module(source, MI50)
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))  # no folder can be made in a file
    assert build(module).startswith(b"\x7fELF")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = build(module)
    monkeypatch.setattr(hip, "_compile", None)
    assert build(module) == code
