"""What a small job loads, where it runs, and what it says while it compiles."""

import numpy as np
import pytest
import scipy
import scipy.sparse
import torch
from packaging.version import Version

import warpfit as wf
from tests.helpers import low_rank, python
from warpfit.data.inputs.checked import CheckedInput
from warpfit.runtime import device as devices

X = low_rank(noise=0.05)


def test_the_command_imports_only_what_its_job_needs(tmp_path):
    np.save(tmp_path / "x.npy", X)
    code = """
import sys, torch
from warpfit.cli import app
app("cp x.npy -r 3 --nonnegative -o m -q".split(), standalone_mode=False)
print(torch.cuda.is_initialized(), *sys.modules)
"""
    woken, *loaded = python(code, tmp_path).stdout.split()
    assert woken == "False"
    slow = {"pandas", "sklearn", "scipy.io", "h5py", "matplotlib"}
    if Version(scipy.__version__) >= Version("1.16"):  # before, Numba's imports brought it in
        slow.add("scipy.sparse")
    assert not slow & {*loaded}


def test_only_a_run_that_compiles_says_so(tmp_path):
    code = "import warpfit, scipy.sparse as s; warpfit.mttkrp(s.eye_array(2), [[[1.0]] * 2] * 2, 0)"
    first, second = (python(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stderr == "warpfit: compiling kernels, which later runs will reuse\n"
    assert second.stderr == ""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "job",
    [
        lambda: wf.cp(X, 3).transform(X),
        lambda: wf.tucker(X, 2).transform(X),
        lambda: wf.select_rank(X, [1, 2]),
        lambda: wf.NMF(2).fit(abs(X[0])).transform(abs(X[1])),
        lambda: wf.consensus_nmf(abs(X[0]), 2, n_init=4),
    ],
)
def test_a_small_job_never_asks_for_a_gpu(job, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it woke the driver"))
    with devices.noting_devices() as chosen:
        job()
    assert {device.type for device in chosen} == {"cpu"}


@pytest.mark.parametrize(
    ("x", "sweeps", "expected"),
    [
        (np.broadcast_to(1.0, (64, 12, 10, 60)), 200, "cpu"),
        (np.broadcast_to(1.0, (64, 12, 10, 60)), 50 * 200, "cuda"),
        (np.broadcast_to(1.0, (300, 300, 300)), 200, "cuda"),
        (np.broadcast_to(1.0, (200, 100, 100)), 200, "cpu"),
        (np.broadcast_to(np.nan, (200, 100, 100)), 200, "cuda"),
        (scipy.sparse.eye_array(10**4), 200, "cpu"),
        (torch.ones(1).expand(300, 300, 300), 200, "cpu"),  # it stays where it lives
    ],
)
def test_auto_goes_by_the_size_of_the_job(x, sweeps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_checked", torch.device)
    monkeypatch.setattr(devices, "_lacks_code", lambda device: "")
    assert CheckedInput(x, None).device_for("auto", 8, sweeps).type == expected
