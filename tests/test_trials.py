"""The trials behind `warpfit check`."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import warpfit as wf
from tests.helpers import H100, pretending
from warpfit.ops.dispatch import KERNELS
from warpfit.runtime.cuda import rtc
from warpfit.trials import _compare, try_kernel


def test_the_trials_launch_every_source_of_kernels():
    triton, ops, launched = pytest.importorskip("triton"), Path(wf.__file__).with_name("ops"), []

    def launcher(module, name, *_):
        launched.append(module.source)
        return rtc.parameters_of(module.source, name).pack

    def launch_in_turn(launches, *_):
        launched.extend(entry.module.source for entry, _ in launches)

    with (
        pretending(H100),
        patch.multiple(
            rtc, launcher=launcher, launch_in_turn=launch_in_turn, clear=lambda *_: None
        ),
        patch.object(triton.JITFunction, "run", lambda f, *_, **__: launched.append(source_of(f))),
        patch("torch._C._cuda_getDevice", lambda: 0, create=True),
        patch("torch._C._cuda_getCurrentRawStream", lambda _: 0, create=True),
    ):
        for name, kernel in KERNELS.items():
            before = len(launched)
            failure = try_kernel(name, torch.device("cpu"), kernel.dtypes[0]).failure
            assert len(launched) > before, name
            assert "result" in failure, name  # nothing ran, so it is wrong, and not broken
    # Not those with helpers alone, which have no grid.
    in_triton = [p for p in ops.rglob("*/*.py") if "tl.program_id" in p.read_text("utf-8")]
    assert {*launched} == {*ops.rglob("*.cu"), *in_triton}


def source_of(kernel):
    return Path(kernel.fn.__code__.co_filename)


@pytest.mark.parametrize(
    ("found", "dtype", "passes"),
    [
        (torch.tensor([100, 1 + 1e-3]), torch.float32, True),
        (torch.tensor([100, 1 + 1e-1]), torch.float32, False),
        (torch.tensor([100, 1 + 1e-6], dtype=torch.float64), torch.float64, False),
        (torch.tensor([100, torch.nan]), torch.float32, False),
        (torch.tensor([100.0]), torch.float32, False),
        (torch.tensor([100, 2]), torch.bfloat16, False),
    ],
)
def test_a_result_must_be_right_for_its_type(found, dtype, passes):
    assert (not _compare(found, torch.tensor([100.0, 1]).double(), dtype).failure) == passes


def test_every_kernel_of_this_machine_passes(device, warpfit):
    status, out, errors = warpfit("check", "--device", device)
    assert (status, errors) == (0, ""), out
    rows = {line.split()[1] for line in out.splitlines() if line.startswith("|")}
    assert rows >= {name for name, kernel in KERNELS.items() if kernel.loop or device == "cuda"}
