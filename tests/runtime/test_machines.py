"""Machines that are not here: containers, old and other GPUs, and other systems."""

import re
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import blobs, low_rank, python
from warpfit.data.inputs.arrays import like
from warpfit.ops import dispatch
from warpfit.ops.dispatch import KERNELS, can_capture, spec_on
from warpfit.runtime import device as devices
from warpfit.runtime.cuda import pinning, rtc

GPU, PACKAGE = torch.device("cuda", 0), Path(wf.__file__).parent
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"]


def kernels_in(*languages):
    return {name for name, kernel in KERNELS.items() if kernel.language in languages}


def usable():
    with dispatch.forcing("kernel"):
        return {name for name in KERNELS if spec_on(name, GPU)}


@pytest.fixture
def _asks_afresh():
    answers = devices.platform_of, devices.triton_obstacle, devices._lacks_code
    for cached in (*answers, dispatch._warn_of_triton):
        cached.cache_clear()
    yield
    for cached in answers:
        cached.cache_clear()


@pytest.fixture
def machine(monkeypatch, _asks_afresh):
    """Makes PyTorch see one GPU."""

    def make(
        capability=(9, 0), gfx="", warp=32, built=ARCHITECTURES, absent=(), allocator="native"
    ):
        found = SimpleNamespace(name="GPU", multi_processor_count=9, total_memory=1 << 30)
        vars(found).update(
            major=capability[0], minor=capability[1], gcnArchName=gfx, warp_size=warp
        )
        if not gfx:
            found.shared_memory_per_block_optin = 101376
        for name, value in {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_arch_list": built,
            "get_device_properties": found,
            "get_allocator_backend": allocator,
        }.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        monkeypatch.setattr(torch.version, "hip", "6.3" if gfx else None)
        monkeypatch.setattr(devices, "_is_installed", lambda module: module not in absent)
        monkeypatch.setattr(sys, "platform", "linux")

    return make


def test_only_one_module_asks_what_kind_a_device_is():
    asking = re.compile(r'is_cuda\b|[=!]= \(?"(cuda|mps)"|"cuda"\)? [=!]=|get_device_capability')
    found = [path.name for path in PACKAGE.rglob("*.py") if asking.search(path.read_text("utf-8"))]
    assert found == ["device.py"]


@pytest.mark.parametrize(
    ("capability", "slow"), [((8, 0), False), ((8, 6), True), ((9, 0), False), ((12, 0), True)]
)
def test_a_recent_nvidia_gpu_runs_every_kernel(capability, slow, machine):
    machine(capability)
    assert usable() == {*KERNELS}
    assert can_capture(GPU)
    assert devices.has_slow_float64(GPU) == slow


@pytest.mark.parametrize(
    ("gfx", "warp", "slow"), [("gfx906:xnack-", 64, False), ("gfx1100", 32, True)]
)
def test_rocm_runs_the_portable_kernels_and_never_reaches_for_nvidia(gfx, warp, slow, machine):
    machine((9, 0), gfx, warp, built=["gfx906", "gfx1100"])  # ROCm reports a capability too
    assert devices.choose_device("auto") == GPU
    assert usable() == kernels_in("portable")
    assert rtc.module(Path("any.cu"), devices.spec_of(GPU)).vendor.__name__.endswith("hip")
    assert not can_capture(GPU)
    assert not pinning.may_pin(torch.empty(64 << 20, dtype=torch.uint8), GPU, mapped=False)
    assert devices.has_slow_float64(GPU) == slow


@pytest.mark.parametrize("kind", ["Windows", "no cuda-core", "T4", "turned off"])
def test_other_machines_take_the_references(kind, machine, monkeypatch):
    machine((7, 5) if kind == "T4" else (8, 6), absent=["cuda.core"] * (kind == "no cuda-core"))
    monkeypatch.setattr(sys, "platform", "win32" if kind == "Windows" else "linux")
    monkeypatch.setenv("WARPFIT_KERNELS", "off" if kind == "turned off" else "")
    assert not usable()
    assert not can_capture(GPU)
    assert devices.has_slow_float64(GPU)
    assert devices.has_bindings(GPU) == (kind in ("T4", "turned off"))


def test_another_allocator_keeps_the_kernels_and_has_no_graphs(machine):
    machine(allocator="cudaMallocAsync")
    assert usable() == {*KERNELS}
    assert not can_capture(GPU)


def remove_compiler(monkeypatch, folder):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(folder))


@pytest.mark.parametrize("remedy", ["install gcc", "install python3-dev", "install triton"])
def test_a_slim_container_warns_once_and_keeps_its_cuda_kernels(
    remedy, machine, monkeypatch, tmp_path, warpfit
):
    machine(absent=["triton"] * ("triton" in remedy))
    if "gcc" in remedy:
        remove_compiler(monkeypatch, tmp_path)
    if "dev" in remedy:
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.warns(UserWarning, match=remedy) as warned:
        assert usable() == kernels_in("portable", "ptx")
    assert len(warned) == 1
    assert not can_capture(GPU)
    assert re.search(f"gram .*PyTorch; the kernel needs .*{remedy}", warpfit("info")[1])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:some of warpfit's kernels")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fits_on_a_gpu_with_no_triton(dtype, monkeypatch):
    monkeypatch.setattr(devices, "triton_obstacle", lambda: "needs Triton")
    x, (points, y) = low_rank((30, 40, 50), noise=0.05), blobs(300, spread=0.1)
    holed = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)
    for job in (
        lambda **options: wf.cp(x, 3, **options).rel_error,
        lambda **options: wf.cp(holed, 3, nonnegative=True, **options).rel_error,
        lambda **options: wf.tucker(holed, 3, **options).rel_error,
        lambda **options: wf.NMF(3, tol=1e-2, **options).fit(abs(x[0])).reconstruction_err_,
        lambda **options: wf.KMeans(3, random_state=0, **options).fit(points).inertia_,
        lambda **options: wf.SVC(**options).fit(points, y).score(points, y),
    ):
        assert job(device="cuda", dtype=dtype) == pytest.approx(job(device="cpu"), rel=1e-2)


@pytest.mark.parametrize(
    ("gpu", "runs"),
    [
        ({"capability": (6, 1)}, False),
        ({"capability": (7, 0)}, False),
        ({"capability": (7, 5)}, True),
        ({"capability": (8, 9)}, True),
        ({"capability": (12, 0)}, False),
        ({"capability": (12, 0), "built": ["sm_90", "compute_90"]}, True),
        ({"gfx": "gfx906:sramecc+", "built": ["gfx90a", "gfx942"]}, False),
    ],
)
def test_a_gpu_that_pytorch_has_no_code_for_is_passed_over(gpu, runs, machine):
    machine(**gpu)
    if runs:
        assert devices.choose_device("auto") == GPU
        return
    with pytest.warns(UserWarning, match="no code for the GPU .*run on the CPU"):
        assert devices.choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=r"no code for the GPU .*device='cpu'"):
        devices.choose_device("cuda")


READ_ONLY = """
import numba.core.caching, torch, warpfit as wf, scipy.sparse

def refuse(locator):
    raise PermissionError
numba.core.caching._CacheLocator.ensure_cache_path = refuse  # root may write anywhere
print(wf.mttkrp(scipy.sparse.eye_array(2), [[[1.0]] * 2] * 2, 0).sum())

from tests import helpers, offline
from warpfit.ops import ger, layout, ttv
x = torch.ones(2, 2, 2, 2)
with offline.compile_only(helpers.H100) as compiled:
    ttv.ttv(x, x[0, 0])
    ger.prepare(layout.contiguous((2, 2)), x.dtype, x.device)(x, x, x, 1)
print(len(compiled))
"""


def test_everything_compiles_with_no_folder_to_keep_it_in(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    (home := tmp_path / "home").touch()  # no folder can be made in a file
    for name in ("XDG_CACHE_HOME", "TRITON_HOME", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    (scratch := tmp_path / "tmp").mkdir()
    ran = python(READ_ONLY, Path(__file__).parents[2], HOME=str(home), TMPDIR=str(scratch))
    assert ran.stdout.split() == ["2.0", "2"]
    assert not [*scratch.glob("warpfit*")]


@pytest.mark.gpu
def test_fits_under_the_cuda_malloc_async_allocator():
    code = """
import numpy as np, torch, warpfit as wf
from tests.helpers import blobs, low_rank
x, gpu = low_rank((30, 40, 50), noise=0.05), {"device": "cuda", "random_state": 0}
print(torch.cuda.get_allocator_backend())
print(wf.cp(x, 3, **gpu).rel_error, wf.tucker(x, 3, tol=0, max_iter=12, **gpu).rel_error)
print(wf.NMF(3, **gpu).fit(abs(x[0])).reconstruction_err_)
print(wf.KMeans(9, **gpu).fit(blobs(999)[0]).inertia_)
print(wf.cp(low_rank((160, 60, 50), noise=0.05), 3, max_memory="3MB", **gpu).rel_error)
"""
    root, allocator = Path(__file__).parents[2], "backend:cudaMallocAsync"
    name, *found = python(code, root, PYTORCH_CUDA_ALLOC_CONF=allocator).stdout.split()
    assert name == "cudaMallocAsync"
    expected = python(code, root).stdout.split()[1:]
    assert np.array(found, float) == pytest.approx(np.array(expected, float), rel=1e-6)


def test_an_apple_tensor_gets_float32_back(monkeypatch):
    """Here the meta device stands for a GPU with no float64."""
    assert devices.widest_float(torch.device("mps")) == torch.float32
    monkeypatch.setattr("warpfit.data.inputs.arrays.widest_float", lambda device: torch.float32)
    template = torch.ones(1, device="meta")
    assert like(torch.ones(2, dtype=torch.float64), template).dtype == torch.float32
    assert like(torch.ones(2, dtype=torch.int64), template).dtype == torch.int64


@pytest.mark.also_emulated
def test_arguments_take_their_declared_types(device):
    if not (spec := devices.spec_of(torch.device(device))):
        pytest.skip("needs a kernel")
    macros = {"REAL": "double", "COUNTER": "Index", "VECTOR": 1, "THREADS": 64, "UNROLL": 1}
    module, a = rtc.module(PACKAGE / "ops/ger/ger.cu", spec, **macros), torch.zeros(1).double()
    a, one = a.to(device), torch.ones_like(a, device=device)
    for alpha in (1, 0.5, 2**70):  # an integer comes first
        module.launch("ger", (1,), (64,), a.zero_(), one, one, alpha, 1, 1, 1, 1)
        assert a.item() == alpha
    for sizes in [(1.0, 1, 1, 1), (2**63, 1, 1, 1), (1, 1, 1)]:
        with pytest.raises(TypeError, match="the kernel ger cannot take"):
            module.launch("ger", (1,), (64,), a, one, one, 1.0, *sizes)


def test_triton_takes_an_integer_of_any_size():
    """It would cut an argument that is annotated `int` to 32 bits."""
    signatures = re.compile(r"(?s)@triton\.jit.*?def \w+\((.*?)\) ->")
    for path in PACKAGE.rglob("*.py"):
        for parameters in signatures.findall(path.read_text("utf-8")):
            assert not re.search(r": (int|float)\b", parameters), path
