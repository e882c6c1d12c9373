"""Checkpoints that a release wrote in the middle of a fit. Never rewrite these files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import warpfit as wf
from warpfit.data.storage import checkpoint

SAVED = Path(__file__).parent.with_name("saved") / "checkpoints-format-1"
# Each fit's method, data and options, and the error at which that release ended it.
FITS = json.loads((SAVED / "fits.json").read_text())


def data_named(name):
    if name != "sparse":
        return np.load(SAVED / "data.npz")[name]
    x = data_named("tensor_float32")
    return sp.coo_array(x * (np.indices(x.shape).sum(0) % 10 == 0))


def error_of(method, data, options, **more):
    x = data_named(data)
    if method != "nmf":
        return getattr(wf, method)(x, **options, **more).rel_error
    return wf.NMF(**options, **more).fit(x).reconstruction_err_ / np.sqrt(np.nansum(x**2))


@pytest.mark.parametrize("name", FITS)
def test_a_released_checkpoint_resumes_to_no_higher_error(name, tmp_path, device, monkeypatch):
    resumed, states = checkpoint.Checkpoint.resumed, []

    def noted(*arguments):
        states.append(resumed(*arguments))
        return states[-1]

    monkeypatch.setattr(checkpoint.Checkpoint, "resumed", noted)
    *fit, released_error = FITS[name]
    path = shutil.copy(SAVED / f"{name}.safetensors", tmp_path)
    assert error_of(*fit, checkpoint=path, device=device) <= released_error * (1 + 1e-5)
    assert states[0] is not None
