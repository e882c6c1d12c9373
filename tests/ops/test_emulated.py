"""The portable kernels on an emulated GPU, and proof that the emulator finds their faults.

Other files have tests marked `also_emulated`, and `pytest --emulate` runs all tests of a device so.
"""

import re

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.emulator import EMULATED, SANITIZED, edited, emulating
from tests.helpers import distance, low_rank, normal
from warpfit.ops.dispatch import KERNELS
from warpfit.trials import try_kernel

pytestmark = pytest.mark.emulated

CPU = torch.device("cpu")
PORTABLE = [name for name, kernel in KERNELS.items() if kernel.language == "portable"]
RAN_WRONGLY = "result|could not launch"  # as against not compiling


def failure_of(kernel, warp, dtype=torch.float64):
    with emulating(EMULATED[warp]):
        return try_kernel(kernel, CPU, dtype).failure


@pytest.mark.parametrize("warp", EMULATED)
@pytest.mark.parametrize("kernel", PORTABLE)
def test_each_kernel_agrees_with_its_reference(kernel, warp):
    # Other tests give the sparse product, which is slow to build, its other types.
    for dtype in [torch.float64] if kernel == "spgemm" else KERNELS[kernel].dtypes:
        assert not failure_of(kernel, warp, dtype)


@pytest.mark.parametrize("warp", EMULATED)
def test_small_sums(warp):
    from warpfit.ops.sums import add_parts, add_rows

    parts, rows = normal(70, 3, 50), normal(3, 5000)
    with emulating(spec := EMULATED[warp]):
        assert distance(add_parts(parts, spec), parts.sum(0)) < 1e-14
        assert distance(add_rows(rows, spec), rows.sum(1, keepdim=True)) < 1e-14


@pytest.mark.parametrize(
    ("kernel", "source", "old", "new"),
    [
        ("gemv", "gemv.cu", "[lane] = sums;\n  __syncthreads();", "[lane] = sums;"),
        ("row_step", "als_update/by_rows.cu", "__syncwarp();  // the pivot's column is final", ""),
        ("online_map", "online_map.cu", "barrier.arrive();", "__syncthreads();"),
    ],
    ids=["of a block", "of a warp", "of the grid"],
)
def test_a_dropped_barrier_is_found(kernel, source, old, new):
    with edited(source, old, new):
        assert re.search(RAN_WRONGLY, failure_of(kernel, 32))


@pytest.mark.skipif(not SANITIZED, reason="needs AddressSanitizer, as `make test` loads it")
def test_reading_one_entry_too_many_is_found():
    with edited("compare.cu", "entries, gridDim.x)", "entries + 1, gridDim.x)"):
        assert "AddressSanitizer" in failure_of("spgemm", 32)


def test_an_address_far_from_any_array_is_found():
    with edited("ger.cu", "across[line]", "across[line + (1LL << 58)]"):
        assert "outside" in failure_of("ger", 32)


def test_an_index_one_past_an_array_is_found():
    with edited("online_map.cu", "other < WARPS;", "other <= WARPS;"):
        assert "out of bounds" in failure_of("online_map", 32)


@pytest.mark.parametrize(
    ("kernel", "source", "old", "new"),
    [
        ("gemv", "gemv.cu", "bit < WARP;", "bit < 32;"),
        ("online_map", "online_map.cu", "k += WARP", "k += 32"),
    ],
    ids=["gemv", "online_map"],
)
def test_a_hard_coded_32_is_found_in_a_wavefront_of_64(kernel, source, old, new):
    with edited(source, old, new):
        assert not failure_of(kernel, 32)
        assert re.search(RAN_WRONGLY, failure_of(kernel, 64))


@pytest.mark.parametrize(
    ("new", "cause"),
    [("-= weight", "off by"), ("+= unknown", "not declared")],
    ids=["wrong", "broken"],
)
def test_an_amd_gpu_falls_back_from_a_kernel_that_fails_its_first_use(new, cause):
    a, x = normal(5, 5), normal(5)
    with edited("ger.cu", "+= weight", new), emulating(EMULATED[64]):
        with pytest.warns(UserWarning, match=f"kernel ger failed its check.*{cause}") as warned:
            found = [wf.ger(a.clone(), x, x), wf.ger(a[:3].clone(), x[:3], x)]
        assert [warning.filename for warning in warned] == [__file__]
    assert found[0].allclose(a + x.outer(x))
    assert found[1].allclose((a + x.outer(x))[:3])


def test_the_check_command_names_a_wrong_kernel(warpfit, monkeypatch):
    monkeypatch.setattr(
        "warpfit.ops.dispatch.KERNELS", {k: KERNELS[k] for k in ("ger", "gemv", "mbp")}
    )
    with edited("ger.cu", "+= weight", "-= weight"), emulating(EMULATED[64]):
        monkeypatch.setattr("warpfit.cli.machine._described", lambda device: "emulated")
        status, out, errors = warpfit("check")
    rows = {line.split()[1]: line for line in out.splitlines() if line.startswith("|")}
    assert (rows["ger"].count("FAILED"), rows["gemv"].count("e-")) == (2, 2)
    assert "needs NVIDIA's tensor cores: mbp" in out
    assert out.endswith("2 of 4 checks passed.\n")
    assert (status, errors.count("\n")) == (1, 1)


X = low_rank((12, 10, 9), 2, noise=0.05)
HOLED = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)


@pytest.mark.parametrize(
    "error_of_fit",
    [
        lambda: wf.cp(X, 2).rel_error,
        lambda: wf.cp(HOLED, 2, nonnegative=True).rel_error,
        lambda: wf.tucker(X, 2).rel_error,
        lambda: wf.NMF(2, tol=1e-6).fit(abs(X[0])).reconstruction_err_,
    ],
    ids=["cp", "masked cp", "tucker", "nmf"],
)
def test_whole_fits_on_an_amd_gpu_mix_kernels_and_references(error_of_fit):
    with emulating(EMULATED[64]) as launched:
        found = error_of_fit()
        launched.clear()  # of the trials
        assert error_of_fit() == found
        assert launched
    assert found == pytest.approx(error_of_fit(), rel=1e-5)
