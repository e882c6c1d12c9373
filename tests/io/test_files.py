"""`wf.read`, `wf.save` and `wf.load`."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import dense_model, distance, low_rank, true_error
from tests.shapes import deviance
from warpfit.constraints import L1, Smooth, Unimodal

X = low_rank(noise=0.05)
LABELLED = xr.DataArray(
    X,
    {
        "gène": ["=1+1", "NA", "007", "<b>", "$x^$", " a ", "", "β", "a\nb", '"'],
        "day": pd.date_range("2020-01-01", periods=11),
        "nm": np.linspace(250, 300, 12),
    },
)


def assert_same(found, expected):
    assert isinstance(found.weights, np.ndarray)
    for name in ("weights", "history", "rel_error", "n_iter", "converged", "mode_names"):
        assert np.array_equal(getattr(found, name), getattr(expected, name))
    for a, b in zip(
        [*found.factors, *found.labels], [*expected.factors, *expected.labels], strict=True
    ):
        assert np.array_equal(a, b)
        assert np.asarray(a).dtype == np.asarray(b).dtype


@pytest.mark.parametrize("x", [X, X.astype("float32"), torch.from_numpy(X), LABELLED])
def test_round_trip(x, tmp_path):
    model = wf.cp(x, 3)
    wf.save(model, tmp_path / "model")
    assert_same(wf.load(str(tmp_path / "model")), model)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.gpu
def test_model_on_a_gpu_loads_as_numpy(tmp_path):
    model = wf.cp(torch.from_numpy(X).cuda(), 3)
    wf.save(model, tmp_path / "model")
    assert np.array_equal(wf.load(tmp_path / "model").factors[1], model.factors[1].cpu())


def test_format_1_still_opens():
    model = wf.load(Path(__file__).parent.with_name("saved") / "cp-format-1.safetensors")
    assert (model.shape, model.rank, model.converged) == ((10, 11, 12), 3, True)
    assert model.rel_error == pytest.approx(true_error(X, model))
    assert (len(model.history), model.history[-1]) == (model.n_iter, model.rel_error)
    assert model.mode_names == LABELLED.dims
    for labels, dim in zip(model.labels, LABELLED.dims, strict=True):
        assert np.array_equal(labels, LABELLED[dim])


def test_counts_constraints_and_parafac2_of_format_1_still_open():
    counted, constrained, ragged = (
        wf.load(Path(__file__).parent.with_name("saved") / f"{name}-format-1.safetensors")
        for name in ("cp-poisson", "cp-constrained", "parafac2")
    )
    assert counted.deviance == pytest.approx(deviance(X.clip(0), dense_model(counted)))
    assert constrained.constraints == {0: Unimodal(), 1: L1(0.1), 2: Smooth(2)}
    assert constrained.rel_error == pytest.approx(true_error(X, constrained))
    assert (ragged.shape, ragged.labels[0].tolist()) == ((3, 110, 12), ["a", "b", "c"])
    fitted = np.concatenate(ragged.to_dense())[ragged.labels[1].argsort()]
    assert ragged.rel_error == pytest.approx(
        distance(fitted - ragged.center, X.reshape(110, 12) - ragged.center)
    )


def test_tucker_of_format_1_still_opens():
    model = wf.load(Path(__file__).parent.with_name("saved") / "tucker-format-1.safetensors")
    assert (model.rank, model.whole_modes, model.nonnegative) == ((2, 11, 3), (1,), (0, 2))
    assert model.rel_error == pytest.approx(distance(dense_model(model), X))
    assert (len(model.history), model.mode_names) == (model.n_iter, LABELLED.dims)


@pytest.mark.parametrize(
    ("fit", "options"),
    [(wf.cp, {"rank": 2, "ridge": 0.1}), (wf.tucker, {"rank": (2, None, 3)})],
)
def test_a_loaded_model_transforms_as_the_fitted_one(fit, options, tmp_path):
    model = fit(LABELLED, nonnegative=[0], max_iter=5, tol=0, **options)
    wf.save(model, tmp_path / "model")
    loaded = wf.load(tmp_path / "model")
    assert type(loaded) is type(model)
    assert np.array_equal(loaded.to_dense(), model.to_dense())
    for mode in range(3):
        assert np.array_equal(loaded.transform(X - 0.4, mode), model.transform(X - 0.4, mode))


def test_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        wf.save(wf.cp(X, 1), tmp_path / "model")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model", "old")]


def test_save_keeps_the_permissions_of_the_old_file(tmp_path):
    (tmp_path / "model").touch(0o600)
    wf.save(wf.cp(X, 1), tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600


def test_save_refuses_what_it_cannot_write(tmp_path):
    model = wf.cp(X, 1)
    with pytest.raises(TypeError, match="must be a warpfit model"):
        wf.save(tmp_path / "model", model)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        wf.save(model, tmp_path / "no" / "model")
    with pytest.raises(ValueError, match="folder"):
        wf.save(model, tmp_path)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda content: content[:-9], "damaged"),
        (lambda content: b"", "not a warpfit model"),
        (lambda content: safetensors.numpy.save({"x": X}), "not a warpfit model"),
        (lambda content: content.replace(b'version":"1"', b'version":"9"'), "Upgrade"),
        (lambda content: content.replace(b"CPModel", b"XYModel"), "does not know"),
        (lambda content: content.replace(b'"CPModel"', b'"tucker" '), "does not know"),
        (lambda content: content.replace(b"factors.1", b"factors.7"), "damaged"),
    ],
)
def test_load_names_the_trouble(spoil, words, tmp_path):
    path = tmp_path / "model"
    wf.save(wf.cp(X, 1), path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=words):
        wf.load(path)


@pytest.mark.parametrize(
    ("name", "write", "key"),
    [
        ("x.npy", lambda file: np.save(file, X), None),
        ("X.NPY", lambda file: np.save(file, np.asfortranarray(X.astype(">f8"))), None),
        ("x.npz", lambda file: np.savez(file, X), None),
        ("x.npz", lambda file: np.savez_compressed(file, a=-X, b=X), "b"),
        ("x.npz", lambda file: np.savez(file, t=[1, 2], x=X, names=np.array([{}])), None),
    ],
)
def test_read(name, write, key, tmp_path):
    with (tmp_path / name).open("wb") as file:
        write(file)
    assert np.array_equal(wf.read(tmp_path / name, key=key), X)


@pytest.mark.parametrize(
    ("name", "write", "key", "words"),
    [
        ("x.npz", lambda file: np.savez(file, a=X, b=X), None, r"--key.*\['a', 'b'\]"),
        ("x.npz", lambda file: np.savez(file, a=X), "b", r"no array 'b'.*\['a'\]"),
        ("x.npy", lambda file: np.save(file, X), "b", "leave out the key"),
        ("x.npy", lambda file: np.save(file, np.array([{}])), None, "Object arrays"),
        ("x.npy", lambda file: file.write(b"1,2\n3,4\n"), None, "not an array of numbers"),
        ("x.npy", lambda file: None, None, "it is empty"),
        ("x.npy", lambda file: (np.save(file, X), file.truncate(300)), None, "damaged"),
        ("x.npz", lambda file: (np.savez(file, X), file.truncate(300)), None, "damaged"),
        ("x.xlsx", lambda file: file.write(b"PK"), None, "not an Excel workbook"),
        ("x.docx", lambda file: file.write(b"PK"), None, r"only \.npy, .*\.csv"),
    ],
)
def test_read_names_the_trouble(name, write, key, words, tmp_path):
    with (tmp_path / name).open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match=words):
        wf.read(tmp_path / name, key=key)
