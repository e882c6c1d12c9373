"""What can be known of NVIDIA's kernels with no GPU: they interpret, and they compile."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests import launches
from tests.helpers import A100, B200, H100, RTX_3060, RTX_5070

pytest.importorskip("triton")
pytest.importorskip("cuda.core")

from benchmarks.spgemm_ablations import EDITS, without
from tests.offline import cases_for, compile_only, machine_code, resources
from warpfit.runtime.cuda import nvidia

MOST_STACK = 128  # bytes; more means that an inner loop spills
MOST_BLACKWELL_STACK = 700  # there `als_update` spills above rank 64


def test_triton_kernels_in_the_interpreter():
    ops = [Path(__file__).with_name(f"test_{n}.py") for n in ("ops", "perturb_ops", "distance_ops")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *ops],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("spec", "launch", "dtype"),
    cases_for(
        [RTX_3060, H100, RTX_5070], launches.PORTABLE + launches.NVIDIA_ONLY, relatives=[A100, B200]
    ),
)
def test_kernels_compile_without_spills(launch, dtype, spec, tmp_path):
    with compile_only(spec) as compiled:
        launch(dtype)
    assert compiled
    for cubin, shared in set(compiled):
        for name, (registers, stack) in resources(cubin, tmp_path).items():
            report = f"{name}: {registers} registers, {stack} bytes spilled, {shared} shared"
            print(report)
            assert stack <= (MOST_STACK if spec.capability < 100 else MOST_BLACKWELL_STACK), report
            assert shared <= spec.shared_memory, report


def test_layers_compile_in_float64_and_overlap_their_products_on_hopper(tmp_path):
    with compile_only(H100) as compiled:
        launches.launch_online_layers(torch.float64)
        launches.launch_layers(torch.float64)
        launches.launch_layers(torch.float32)
    assert max(resources(cubin, tmp_path)["train"][1] for cubin, _ in set(compiled)) <= MOST_STACK
    # Small changes make the compiler wait after every product.
    code = machine_code(compiled[-1][0], tmp_path)["train"]
    assert 0 < 8 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA")


def test_the_assembler_keeps_the_products_of_the_distance_kernels(tmp_path):
    """Where it drops them, it leaves one that writes to the zero register."""
    with compile_only(H100) as compiled:
        launches.launch_distances(torch.float32)
    code = "".join(text for cubin, _ in compiled for text in machine_code(cubin, tmp_path).values())
    assert "HGMMA" in code
    assert not re.search(r"HGMMA\S* RZ", code)


@pytest.mark.parametrize(
    "launch", [launches.launch_ttm, launches.launch_beta_divergence, launches.launch_nmf_update]
)
def test_dependent_launches_wait_before_they_touch_memory(launch, tmp_path):
    with compile_only(H100) as compiled:
        launch(torch.float32)
    for cubin in {cubin for cubin, _ in compiled}:
        for name, code in machine_code(cubin, tmp_path).items():
            before, wait, _ = code.partition("ACQBULK")
            assert wait, name
            assert not re.search("STG" if name == "add_rows" else "STG|LDG", before), name


@pytest.mark.parametrize(
    ("spec", "dtype", "index", "ablations"),
    [
        (H100, torch.float64, torch.int32, ()),
        (A100, torch.float32, torch.int64, ()),
        (RTX_3060, torch.complex128, torch.int64, ()),
        (RTX_5070, torch.int64, torch.int32, ()),
        (B200, torch.complex64, torch.int32, EDITS),
    ],
)
def test_sparse_kernels_compile_without_spills(spec, dtype, index, ablations, tmp_path):
    with without(*ablations) if ablations else nullcontext():
        entries = launches.sparse_entries(dtype, index, spec)
        cubins = [bytes(nvidia.compile_module(entry.module).code) for entry in entries]
    for entry, cubin in zip(entries, cubins, strict=True):
        for name, (_, stack) in resources(cubin, tmp_path).items():
            assert stack <= MOST_STACK, (name, entry.module.macros)
        assert entry.shared + 256 <= spec.shared_memory
