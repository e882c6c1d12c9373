"""What can be known of the kernels with no card: they interpret, and they compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import A100, B200, DTYPES, H100
from warpfit.ops import als_update
from warpfit.ops.gram import gram
from warpfit.ops.residual import residual
from warpfit.ops.ttm import ttm
from warpfit.ops.ttv import ttv
from warpfit.runtime import device as devices

pytest.importorskip("triton")
pytest.importorskip("cuda.core")

from tests.offline import compile_only, resources
from tests.test_als_update import make_models

MOST_STACK = 128  # bytes; more means that an inner loop spills


def test_triton_kernels_in_the_interpreter():
    ops = Path(__file__).with_name("test_ops.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", ops],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def launch_ttm(dtype):
    for view in ((4, 8, 1), (4, 8, 4)):
        ttm(torch.ones(view, dtype=dtype), torch.ones(32, 8, dtype=dtype), "highest")


def launch_coarse_ttm(dtype):
    for precision in ("high", "fast"):
        ttm(torch.ones(4, 8, 1, dtype=dtype), torch.ones(64, 8, dtype=dtype), precision)


def launch_bounded_ttm(dtype):
    for view, columns, precision in [
        ((4, 8, 1), 128, "highest"),
        ((4, 8, 4), 128, "highest"),
        ((4, 7, 1), 8, "highest"),
        ((4, 8, 6), 32, "fast"),
    ]:
        x, matrix = torch.ones(view, dtype=dtype), torch.ones(columns, view[1], dtype=dtype)
        ttm(x, matrix, precision, peak=1.0)


def launch_ttv(dtype):
    for after in (1, 4):
        ttv(torch.ones(2, 4, 100, after, dtype=dtype), torch.ones(2, 100, dtype=dtype))


def launch_gram(dtype):
    for after in (1, 4):
        gram(x := torch.ones(4, 8, after, dtype=dtype), x, "highest")


def launch_residual(dtype):
    residual(torch.ones(4, 4, dtype=dtype), torch.ones(1).double(), [torch.ones(1, 4)] * 2)


def launch_als_update(dtype):
    for rank in (16, 128):
        models = make_models(1, rank, 4, dtype, "cpu")
        als_update.als_update(models, 0, models.factors[0], models.weights.new_empty(1))


@pytest.mark.parametrize("card", [A100, H100, B200], ids=["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize(
    ("launch", "dtype"),
    [
        (launch_coarse_ttm, torch.float32),
        (launch_bounded_ttm, torch.float32),
        *[
            (launch, dtype)
            for launch in (launch_ttm, launch_ttv, launch_gram, launch_residual, launch_als_update)
            for dtype in DTYPES
        ],
    ],
)
def test_kernels_compile_without_spills(launch, dtype, card, monkeypatch, tmp_path):
    for module in (devices, als_update):
        monkeypatch.setattr(module, "card_of", lambda device: card)
    with compile_only(card.capability) as compiled:
        launch(dtype)
    assert compiled
    for cubin, shared in compiled:
        for name, (registers, stack) in resources(cubin, tmp_path).items():
            report = f"{name}: {registers} registers, {stack} bytes spilled, {shared} shared"
            print(report)
            assert stack <= MOST_STACK or card is B200, report
            assert shared <= 99 * 1024, report  # the least that a supported card has
