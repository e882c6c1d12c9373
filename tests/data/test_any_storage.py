"""Centring, scaling and held-out cells give the dense result, and never make the data dense."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from tests.helpers import dense_model, distance, low_rank
from tests.large import MATRIX, SEEN, X, cp, difference, ranks, thinned, tucker, with_gaps
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.operands.make import dense as dense_source
from warpfit.data.operands.make import sparse as sparse_source
from warpfit.data.operands.make.sparse import SparseBuilder

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("_no_rough_copy")]

SPARSE = thinned(X)


@pytest.fixture(autouse=True)
def _never_dense(monkeypatch):
    """These small tensors are so full that they would be."""
    monkeypatch.setattr(sparse_source, "_DENSE_COPIES", np.inf)


@pytest.fixture(params=["held", "streamed"])
def storage(request, monkeypatch):
    """Sparse data is held, or comes in several slabs."""
    if request.param == "streamed":
        monkeypatch.setattr(SparseBuilder, "_fits_on_device", lambda _: False)
        monkeypatch.setattr(SparseBuilder, "_slab_size", lambda _: 1000)


def stream_dense_data(monkeypatch, step):
    start = dense_source.Stream.__init__

    def in_small_slabs(stream, *arguments):
        start(stream, *arguments)
        stream.step = step

    monkeypatch.setattr(dense_source.DenseBuilder, "_fits_on_device", lambda _: False)
    monkeypatch.setattr(dense_source.Stream, "__init__", in_small_slabs)


def as_dense(x, mask=None):
    return np.where(x.toarray() != 0, x.toarray(), np.nan) if isinstance(mask, str) else x.toarray()


def assert_as_dense(fit, x, device, mask=None, limit=1e-7, **options):
    known = None if isinstance(mask, str) else mask
    expected = fit(as_dense(x, mask), mask=known, **options)
    assert difference(fit(x, mask=mask, device=device, **options), expected) < limit


@pytest.mark.parametrize("fit", [cp, tucker])
@pytest.mark.parametrize(
    "options",
    [
        {"center": 0},
        {"scale": 2},
        {"center": 1, "scale": 1},
        {"center": 2, "scale": 0},
        {"center": 0, "scale": 1, "mask": SEEN},
    ],
)
def test_sparse_data_is_centred_and_scaled_as_dense_data_is(fit, options, storage, device):
    assert_as_dense(fit, SPARSE, device, **options)
    assert_as_dense(fit, SPARSE, device, limit=1e-2, dtype="float32", **options)


def test_other_centred_fits(storage, device):
    assert_as_dense(cp, SPARSE, device, mask="stored", center=0, scale=2, ridge=1e-3)
    assert_as_dense(cp, SPARSE * 1e200, device, center=1, nonnegative=[0])
    assert_as_dense(cp, thinned(MATRIX), device, center=1, scale=1)
    assert_as_dense(cp, thinned(low_rank((70, 60, 5))), device, center=1, rank=2)
    assert_as_dense(tucker, SPARSE, device, center=1, rank=(None, 3, 3))
    assert_as_dense(tucker, SPARSE, device, center=1, rank=None, rel_error=0.8)


def test_a_full_slice_with_a_large_mean_and_an_empty_slice_lose_no_digits(device):
    x = SPARSE.toarray()
    x[:, 3], x[:, 4], x[:, 5] = 1e4 + X[:, 3], 7.0, 0
    options = {"center": 1, "scale": 1, "dtype": "float32", "device": device}
    assert difference(cp(sp.coo_array(x), **options)[:2], cp(x, **options)[:2]) < 1e-3


@pytest.mark.parametrize("level", [0.1, 1e3 * np.pi])
@pytest.mark.parametrize("form", ["sparse", "streamed"])
def test_a_long_constant_slice_is_not_scaled_up_from_its_rounding(form, level, device, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.random((300, 8, 400)) * (rng.random((300, 8, 400)) < 0.02)
    x[:, 3], x[:, 4] = level, level * (1 + 1e-9 * rng.normal(size=(300, 400)))
    options = {"center": 1, "scale": 1, "max_iter": 1, "tol": 0, "device": device}
    if form == "streamed":
        stream_dense_data(monkeypatch, step=1)
    scales = wf.cp(sp.coo_array(x) if form == "sparse" else x, 1, **options).scale.ravel()
    assert scales[3] >= level
    np.testing.assert_allclose(np.delete(scales, 3), np.delete(x.std((0, 2)), 3), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("fit", [wf.cp, wf.tucker])
def test_a_centred_model_takes_sparse_data_everywhere(fit, dtype, device):
    x, limit = SPARSE.toarray(), np.finfo(dtype).eps ** 0.5
    model = fit(x, 3, center=1, scale=2, max_iter=20, dtype=dtype, random_state=0)
    for mode in range(3):
        found = model.transform(SPARSE, mode=mode, device=device)
        assert distance(found, model.transform(x, mode=mode)) < limit
        table = wf.diagnose(model, SPARSE, mode=mode, device=device)
        pd.testing.assert_frame_equal(table, wf.diagnose(model, x, mode=mode), rtol=1e-4)


def test_halves_and_ragged_slices_are_centred_too(device):
    options = {"center": 2, "max_iter": 12, "tol": 0, "random_state": 0}
    halves = wf.split_half(SPARSE, 2, device=device, **options)
    for found, expected in zip(
        halves.models, wf.split_half(SPARSE.toarray(), 2, **options).models, strict=True
    ):
        assert distance(dense_model(found), dense_model(expected)) < 1e-7
    slices = [*SPARSE.toarray()]
    model = wf.parafac2([*map(sp.csr_array, slices)], 2, device=device, **options)
    assert distance(model.history, wf.parafac2(slices, 2, **options).history) < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hold_out": "cells", "nonnegative": True},
        {"center": 0, "scale": 1},
        {"mask": SEEN, "center": 2},
        {"mask": "stored", "ridge": 1e-2},
        {"loss": "poisson"},
        {"model": "nmf"},
        {"constraints": {1: wf.constraints.Smooth(1)}},
    ],
)
@pytest.mark.parametrize(("dtype", "limit"), [("float64", 1e-5), ("float32", 1e-2)])
def test_ranks_of_sparse_data_are_those_of_dense_data(options, dtype, limit, storage, device):
    x = thinned(MATRIX).tocsr() if "model" in options else abs(SPARSE)
    assert_as_dense(ranks, x, device, limit=limit, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {}),
        (np.asfortranarray(X), {"hold_out": "cells", "center": 0, "scale": 1}),
        (with_gaps(X), {"nonnegative": True}),
        (X, {"mask": SEEN}),
        (X.clip(0), {"loss": "poisson"}),
        (MATRIX, {"model": "nmf"}),
    ],
)
def test_ranks_of_streamed_data_are_those_of_held_data(x, options, device, monkeypatch):
    expected = ranks(x, **options)
    stream_dense_data(monkeypatch, step=8)
    assert difference(ranks(x, device=device, **options), expected) < 1e-5


def test_only_sparse_data_whose_cells_take_less_memory_is_made_dense(monkeypatch):
    monkeypatch.undo()

    def stays(x, max_memory=None):
        placement = Placement(torch.float64, torch.device("cpu"), max_memory=max_memory)
        return sparse_source.in_smaller_form(CheckedInput(x, None), placement).sparse is not None

    assert not stays(SPARSE)
    assert stays(SPARSE, max_memory=X.nbytes)
    assert stays(sp.coo_array(X * (np.random.default_rng(0).random(X.shape) < 0.1)))
    assert_as_dense(cp, SPARSE, "cpu", mask="stored", center=0, ridge=1e-3)


def test_a_sparse_tensor_too_large_to_be_dense(device):
    rng, shape = np.random.default_rng(0), (30_000, 20_000, 10_000)
    x = sp.coo_array((rng.random(5000), tuple(rng.integers(12, size=(3, 5000)) * 800)), shape)
    options = {"center": 1, "scale": 1, "max_iter": 6, "tol": 0, "device": device}
    assert wf.cp(x, 2, **options).rel_error < 0.6
    assert wf.tucker(x, 2, **options).rel_error < 0.6
    table = wf.select_rank(x, [1, 2], n_init=2, random_state=0, **options).table
    assert table["train_error"].max() < 0.6
