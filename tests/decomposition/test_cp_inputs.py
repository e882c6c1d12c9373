"""`wf.cp` on data as it really comes, and on bad arguments."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import LAYOUTS, distance, low_rank, true_error

X = low_rank(noise=0.05)


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [(scale, "float32") for scale in (1e-30, 1e-9, 1e3, 1e11, 1e20, 1e35)]
    + [(scale, "float64") for scale in (1e-300, 1e-90, 1e20, 1e90, 1e300)],
)
def test_scale_changes_only_the_weights(scale, dtype, device):
    plain = wf.cp(X.astype(dtype), 3, device=device)
    x = (X * scale).astype(dtype)
    scaled = wf.cp(x, 3, device=device)
    assert scaled.rel_error == pytest.approx(plain.rel_error, rel=1e-5)
    assert abs(scaled.n_iter - plain.n_iter) <= 6
    assert distance(scaled.weights.astype(float) / scale, plain.weights) < 1e-3
    assert np.array_equal(x, (X * scale).astype(dtype))
    assert wf.cp(x, 3, init=scaled, device=device).n_iter == 6


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_changes_nothing(layout, device):
    clean, model = (wf.cp(x, 3, device=device) for x in (X, layout(X)))
    assert model.n_iter == clean.n_iter
    assert all(distance(a, b) < 1e-8 for a, b in zip(model.factors, clean.factors, strict=True))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16])
def test_other_real_types_become_float32(dtype, device):
    x = np.round(X * (1 if dtype is bool else 50)).clip(0).astype(dtype)
    clean, model = (wf.cp(x, 2, device=device) for x in (x.astype(np.float32), x))
    assert model.weights.dtype == np.float32
    assert np.array_equal(model.weights, clean.weights)


@pytest.mark.parametrize("dtype", ["float32", np.float32, torch.float32])
def test_dtype_converts(dtype):
    assert wf.cp(X, 3, dtype=dtype).factors[0].dtype == np.float32


@pytest.mark.parametrize("shape", [(1, 1), (1, 9, 1), (7, 1, 8)])
def test_modes_of_size_one(shape, device):
    assert wf.cp(low_rank(shape, 1), 1, device=device).rel_error < 1e-12


@pytest.mark.parametrize(
    "context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_torch_input_is_detached_and_comes_back_where_it_was(context, device):
    x = torch.from_numpy(X).float().to(device).requires_grad_()
    for where in ("auto", "cpu"):
        with context():
            model = wf.cp(x, 3, device=where)
        for part in (model.weights, *model.factors, model.to_dense()):
            assert (part.device, part.dtype, part.requires_grad) == (x.device, x.dtype, False)
        assert model.rel_error == pytest.approx(true_error(x, model), rel=1e-4)


@pytest.mark.gpu
def test_cupy_in_and_out():
    cupy = pytest.importorskip("cupy")
    model = wf.cp(cupy.asarray(X), 3)
    assert isinstance(model.factors[0], cupy.ndarray)
    assert distance(model.to_dense().get(), X) == pytest.approx(model.rel_error)


def test_labels_reach_the_model():
    x = xr.DataArray(X, {"gene": np.array(list("abcdefghij"), "S")}, ["gene", "donor", "time"])
    model = wf.cp(x, 2)
    assert model.mode_names == ("gene", "donor", "time")
    assert (model.labels[0].tolist(), model.labels[1]) == (list("abcdefghij"), None)
    table = pd.DataFrame({"a": pd.array([1, 2], "Int64"), 7: [2.0, 4.0]}, index=["x", "y"])
    model = wf.cp(table, 1)
    assert [labels.tolist() for labels in model.labels] == [["x", "y"], ["a", "7"]]
    assert np.allclose(model.to_dense(), [[1, 2], [2, 4]])


@pytest.mark.parametrize(
    ("value", "words"), [(np.inf, "infinity"), (-1e300, "too large for float32")]
)
def test_bad_cell_is_named(value, words, device):
    x = np.asfortranarray(X)
    x[4, 0, 7] = value
    with pytest.raises(ValueError, match=rf"{words}.*\[4, 0, 7\]"):
        wf.cp(x, 2, dtype="float32", device=device)


FACTORS = [np.ones((size, 2)) for size in X.shape]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x": np.ones((3, 0, 2))}, ValueError, "x is empty"),
        ({"x": np.ones(5)}, ValueError, "at least 2 modes"),
        ({"x": X * 1j}, TypeError, "x is complex"),
        ({"x": "file.npy"}, TypeError, "x must be an array of numbers, not str"),
        ({"x": pd.DataFrame({"id": ["001", "002"], "a": 1})}, TypeError, "column 'id'"),
        ({"x": pd.DataFrame({"t": pd.to_datetime([1, 2]), "a": 1})}, TypeError, "column 't'"),
        ({"x": X * 1e-50, "dtype": "float32"}, ValueError, "too small for float32"),
        ({"x": np.ones((60, 60, 60)), "rank": 1, "max_memory": "50kB"}, MemoryError, "needs"),
        ({"x": np.full((9, 9, 9), 3e38, "f")}, ValueError, "weights are too large"),
        ({"rank": 0}, ValueError, "rank must be at least 1"),
        ({"rank": 2.5}, TypeError, "rank must be a whole number"),
        ({"n_init": 0}, ValueError, "n_init"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"tol": -1}, ValueError, "tol"),
        ({"ridge": np.nan}, ValueError, "ridge"),
        ({"init": "nndsvd"}, ValueError, "init must be"),
        ({"init": FACTORS[:2]}, ValueError, "init has 2 factors"),
        ({"init": FACTORS[::-1]}, ValueError, r"factor 0 must have shape \(10, 2\)"),
        ({"init": ([1, np.nan], FACTORS)}, ValueError, "weights must be finite"),
        ({"fixed_modes": [0]}, ValueError, "pass a model as init"),
        ({"fixed_modes": [3], "init": FACTORS}, ValueError, "fixed_modes"),
        ({"fixed_modes": [0, 1, 2], "init": FACTORS}, ValueError, "nothing to fit"),
        ({"dtype": "int8"}, ValueError, "dtype must be"),
        ({"precision": "low"}, ValueError, "precision must be"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"device": "cuda:99"}, ValueError, "not available"),
        ({"random_state": -1}, ValueError, "random_state"),
        ({"callback": 1}, TypeError, "callback"),
        ({"max_memory": "lots"}, ValueError, "max_memory must be"),
        ({"max_memory": "1kB"}, MemoryError, "max_memory is 1.0 KB"),
    ],
)
def test_bad_argument(arguments, error, words):
    with pytest.raises(error, match=words):
        wf.cp(**{"x": X, "rank": 2} | arguments)


def test_job_too_large_fails_at_once(device):
    with pytest.raises(MemoryError, match=r"needs at least .* TB"):  # even one slice at a time
        wf.cp(np.broadcast_to(1.0, (10**6,) * 3), 2, device=device)
    with pytest.raises(MemoryError, match="Lower the rank"):
        wf.cp(X, 10**6, device=device)
    assert wf.cp(X, 3, device=device).converged
