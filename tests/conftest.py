import gc
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.emulator import EMULATED, emulating
from tests.helpers import H100, INTERPRETED, RTX_3060, low_rank, pretending
from warpfit.cli import main
from warpfit.ops.dispatch import forcing
from warpfit.runtime import device as devices
from warpfit.runtime.cuda import rtc
from warpfit.solvers import mixed_precision

DATA = Path(os.environ["WARPFIT_DATA"]).resolve() if "WARPFIT_DATA" in os.environ else None


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="run every test of a device emulated")
    parser.addoption("--as-rtx", action="store_true", help="treat the GPU as an RTX 3060")


@pytest.fixture(autouse=True, scope="session")
def _as_rtx(request):
    """The driver builds PTX for Ampere on any later GPU, and the planners get the RTX's record."""
    if not request.config.option.as_rtx:
        yield
        return
    real = devices.platform_of

    def platform_of(device):
        return replace(real(device), spec=RTX_3060) if devices.is_gpu(device) else real(device)

    with (
        patch.object(devices, "platform_of", platform_of),
        patch("warpfit.runtime.cuda.nvidia.target_of", lambda _: ("compute_80", "ptx")),
    ):
        yield


def pytest_configure(config):
    """Numba notices a change in a loop's own file, but not in a loop that it calls."""
    package = Path(devices.__file__).parents[1]
    called = [
        *package.glob("runtime/cpu/*.py"),
        *package.glob("ops/*/c*.py"),
        *package.glob("ops/*/cpu/*.py"),
        *package.glob("ops/small_fits/*.py"),
        *package.glob("ops/smo/*.py"),
    ]
    changed = max(path.stat().st_mtime for path in called)
    for index in package.glob("ops/**/__pycache__/*.nbi"):
        if index.stat().st_mtime < changed:
            index.unlink(missing_ok=True)


def pytest_collection_finish(session):
    """Or every full collection of garbage would walk through all of PyTorch, and all the tests."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not devices.spec_of(devices.choose_device("auto")):
        pytest.skip("needs a GPU")


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    kinds = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
    if metafunc.config.option.emulate or metafunc.definition.get_closest_marker("also_emulated"):
        kinds += [pytest.param(w, marks=pytest.mark.emulated, id=f"warp{w}") for w in EMULATED]
    metafunc.parametrize("device", kinds, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Each device in turn. In the emulator or Triton's interpreter, the CPU stands in for a GPU."""
    if request.param in EMULATED:
        with emulating(EMULATED[request.param]), forcing("kernel"):
            yield "cpu"
    elif INTERPRETED:
        monkeypatch.setattr(rtc.Module, "launch", lambda *_, **__: pytest.skip("not Triton"))
        with pretending(H100):
            yield request.param
    else:
        yield request.param


@pytest.fixture(autouse=True)
def _any_job_wakes_the_gpu(request, monkeypatch):
    """In a test of the GPU, "auto" means the GPU however small the data."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(devices, "GPU_START_UP_WORK", -1)


@pytest.fixture(autouse=True)
def _poisoned_outputs(monkeypatch):
    """Kernels get their outputs from `new_empty`, so a cell that they skip stays NaN, or -1."""

    def poisoned(self, *args, **kwargs):
        output = torch._C.TensorBase.new_empty(self, *args, **kwargs)
        return output.fill_(-1 if output.dtype in (torch.int32, torch.int64) else float("nan"))

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def _no_rough_copy(monkeypatch):
    """For fits that must match sweep by sweep, on a GPU that is slow in float64 too."""
    monkeypatch.setattr(mixed_precision, "has_slow_float64", lambda device: False)


@pytest.fixture
def data():
    if DATA is None:
        pytest.skip("set WARPFIT_DATA to the folder of real data")
    return DATA


@pytest.fixture
def warpfit(tmp_path, monkeypatch, capsys):
    """Run the command in a folder that holds x.npy. Returns (status, output, errors)."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", low_rank(noise=0.05))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["warpfit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
