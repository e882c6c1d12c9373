"""Integers, class names, codes and row numbers keep their meaning."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from warpfit.data.storage import container

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

FAR = np.array([0] * 5 + [1] * 5 + [1_000_000, 1_000_001, 1_000_100, 1_000_101])[:, None]
OFFSET = 10**8 + np.outer(np.arange(9) - 4, np.arange(7) - 3)  # of rank 2


@pytest.mark.parametrize("seed", range(4))
def test_kmeans_keeps_large_integers_apart_or_warns(seed, device):
    model = wf.KMeans(3, random_state=seed, device=device)
    assert model.fit(FAR).inertia_ == pytest.approx(3.5)
    with pytest.warns(UserWarning, match="too tight.*float64"):
        model.fit(FAR.astype("float32"))
    assert model.fit(np.minimum(FAR, 255) + np.arange(14)[:, None]).cluster_centers_.itemsize == 4


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, sp.csr_array, np.uint32])
def test_large_integers_are_decomposed_in_float64(form, device):
    x = form(OFFSET)
    assert np.abs(np.asarray(wf.tucker(x, 2, device=device).to_dense()) - OFFSET).max() < 0.01
    assert wf.cp(x, 1, device=device).weights.itemsize == 8
    assert wf.NMF(1, device=device).fit(x).components_.itemsize == 8
    assert wf.cp(form(OFFSET % 100), 1, device=device).weights.itemsize == 4


def test_integers_under_a_mask_or_on_a_disk(tmp_path):
    x = np.where(seen := ~np.eye(*OFFSET.shape, dtype=bool), OFFSET % 100, -(10**9))
    assert wf.cp(x, 1, mask=seen).weights.itemsize == 4
    with h5py.File(tmp_path / "x.h5", "w") as file:
        assert wf.cp(file.create_dataset("x", data=OFFSET, chunks=(2, 2)), 1).weights.itemsize == 8


def test_a_checkpoint_of_large_integers_in_float32_goes_on(tmp_path):
    options = {"max_iter": 12, "tol": 0, "checkpoint": tmp_path / "saved"}
    wf.cp(OFFSET, 1, dtype="float32", callback=lambda *_: True, **options)
    assert container.read(tmp_path / "saved")[2]["settings"]["dtype"] == "float32"
    shutil.copy(tmp_path / "saved", tmp_path / "copy")
    assert wf.cp(OFFSET, 1, **options).weights.itemsize == 4
    with pytest.raises(ValueError, match="its dtype is float32, not float64"):
        wf.cp(OFFSET, 1, dtype="float64", **options | {"checkpoint": tmp_path / "copy"})


@pytest.fixture
def train(warpfit):
    def run(*options, **columns):
        pd.DataFrame(columns).to_csv("t.csv", index=False)
        command = ["train", "t.csv", "--target", "y", "--model", "svm", "-o", "m", "--seed", 0]
        status, out, err = warpfit(*command, "--json", *options)
        assert status == 0, err
        return json.loads(out)

    return run


def test_class_codes_stay_text(train, warpfit):
    codes = ["1.1", "1.10", "1.2", "1.20"]
    facts = train("--task", "classify", x=[0, 1, 2, 3] * 10, y=codes * 10)
    assert (facts["classes"], facts["accuracy"]) == (codes, 1)
    Path("new.csv").write_text("x,y\n0,1.10\n1,1.10\n")
    assert json.loads(warpfit("predict", "m", "new.csv", "--json")[1])["accuracy"] == 0.5
    assert train(x=[0, 1] * 10, y=["007", "7"] * 10)["classes"] == ["007", "7"]
    assert train(x=[0, 0, 1] * 10, y=["1", "1.0", "2"] * 10)["classes"] == ["1", "2"]


@pytest.mark.parametrize(
    ("name", "numbers"), [("rownames", range(1, 201)), ("n", range(200)), ("ID", range(7, 607, 3))]
)
def test_a_row_number_is_no_input(name, numbers, train):
    noise = np.random.default_rng(0).random(200)
    columns = {name: numbers, "noise": noise, "y": np.repeat([*"ab"], 100)}
    facts = train(**columns)
    assert (facts["features"], facts["accuracy"] < 0.7) == (["noise"], True)
    assert f"column '{name}' only numbers the rows" in facts["warnings"][0]
    assert train("--keep", name, **columns)["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["EUR 3.5", "EUR 7.0"], "amounts such as 'EUR 3.5'"),
        (["01234", "99501"], "codes such as '01234'"),
        (["North", "NORTH"], "'North' and 'NORTH'"),
        (["ok", "ok"], "'ok' in every row"),
    ],
)
def test_a_doubtful_column_gives_a_warning(values, words, train):
    (warning,) = train(c=values * 10, x=[0, 1] * 10, y=[*"ab"] * 10)["warnings"]
    assert words in warning


@pytest.mark.parametrize("values", [["TRUE", "FALSE"], ["true", "false"], ["007", "010"]])
def test_a_frame_from_pandas_predicts_as_the_command_does(values, train):
    train("--text", "c", c=values * 10, y=[*"ab"] * 10)
    table = pd.read_csv("t.csv").rename(columns=str.upper)
    assert (wf.load("m").predict(table) == table["Y"]).all()


def test_a_target_has_the_decimal_mark_of_the_features(warpfit):
    Path("t.csv").write_text("y;x\n" + "".join(f"5.{300 + i};0,{i}\n" for i in range(30)))
    assert warpfit("train", "t.csv", "--target", "y", "--model", "rbf", "-o", "m")[0] == 0
    frame = pd.DataFrame({"x": ["0.15", ""]})  # as with keep_default_na=False
    assert wf.load("m").predict(frame) == pytest.approx([5315] * 2, abs=30)


def test_what_pandas_has_lost_is_named(train, warpfit):
    train("--text", "code", c=["None", "Low"] * 10, code=["1.1", "1.10"] * 10, y=[*"ab"] * 10)
    with pytest.warns(UserWarning, match="keep_default_na=False|dtype=str") as seen:
        wf.load("m").predict(pd.read_csv("t.csv"))
    assert len(seen) == 2
    Path("new.csv").write_text("C,Code\n,1.10\nLOW,1.100\n")
    (warning,) = json.loads(warpfit("predict", "m", "new.csv", "--json")[1])["warnings"]
    assert "'1.100', which training did not see" in warning
