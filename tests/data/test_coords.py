"""The data's other coordinates reach a model, its loadings and its file."""

import pickle
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import warpfit as wf
from tests.helpers import low_rank

SAVED = Path(__file__).parent.with_name("saved")
ABOUT = {
    "status": np.array(["ill", "well", "=1+1", "ill"]),
    "age": np.array([31, 45, 27, 60]),
    "dose": np.array([0.5, np.nan, 2, 1]),
    "smokes": np.array([True, False, False, True]),
    "seen": np.array(["2020-01-01", "2020-02-01", "NaT", "2021-05-05"], "datetime64[ns]"),
}
X = xr.DataArray(
    low_rank((4, 3, 5), 1),
    {"patient": [*"abcd"], "gene": [*"xyz"], "site": "north"}
    | {name: ("patient", values) for name, values in ABOUT.items()},
    ["patient", "gene", "day"],
    name="level",
)


def assert_about(model):
    table = model.loadings("patient")
    assert (table.index.name, table.index.tolist()) == ("patient", [*"abcd"])
    pd.testing.assert_frame_equal(table.iloc[:, 1:].reset_index(drop=True), pd.DataFrame(ABOUT))
    assert table["component_0"].tolist() == model.factors[0][:, 0].tolist()


@pytest.mark.parametrize("fit", [wf.cp, wf.tucker])
def test_they_are_kept_saved_and_pickled(fit, tmp_path):
    wf.save(model := fit(X, 1), tmp_path / "model")
    loaded = wf.load(tmp_path / "model")
    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert_about(each)
    assert np.array_equal(loaded.component_variance, model.component_variance)
    assert model.loadings(-1).index.tolist() == [*range(5)]


def test_saved_models_with_and_without_them_open():
    assert_about(wf.load(SAVED / "cp-with-coords-format-1.safetensors"))
    earlier = wf.load(SAVED / "cp-format-1.safetensors")
    assert (earlier.coords, earlier.component_variance) == ((), None)
    assert earlier.loadings(0).shape == earlier.factors[0].shape


def test_netcdf(tmp_path):
    X.to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    assert_about(wf.cp(wf.read(tmp_path / "x.nc"), 1))


def test_anndata_and_multiindex():
    obs = pd.DataFrame({"kind": pd.Categorical(["T", None, "B", "T"])}, [*"abcd"])
    obs["genes"] = pd.array([1, None, 3, 4], "Int64")
    table = wf.cp(anndata.AnnData(X.values[..., 0], obs), 1).loadings("obs")
    assert table["kind"].tolist() == ["T", "", "B", "T"]
    assert table["genes"].tolist() == pytest.approx([1, np.nan, 3, 4], nan_ok=True)
    index = pd.MultiIndex.from_product([["ill", "well"], [1, 2]], names=["status", "visit"])
    table = wf.cp(pd.DataFrame(X.values[..., 0], index), 1).loadings(0)
    assert (table["status"].iloc[2], table["visit"].tolist()) == ("well", [1, 2, 1, 2])


@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ",")])
def test_columns_that_a_label_decides(sep, decimal, tmp_path):
    table = X.drop_vars("seen").to_dataframe().reset_index()
    table["code"] = table["gene"].map({"x": "007", "y": "12", "z": "3"})
    table["arm"] = table["status"].where(~table["patient"].duplicated())  # only on a first row
    table["error"], table["plate"] = table["level"] / 10, np.arange(len(table)) % 2
    table.to_csv(tmp_path / "long.csv", index=False, sep=sep, decimal=decimal)
    x = wf.read(tmp_path / "long.csv", modes=["patient", "gene", "day"], value="level")
    assert {*x.coords} - {*x.dims} == {"status", "age", "dose", "smokes", "code", "arm"}
    assert (x["code"].values.tolist(), x["age"].values.tolist()) == (
        ["007", "12", "3"],
        [*ABOUT["age"]],
    )
    assert x["arm"].values.tolist() == x["status"].values.tolist() == [*ABOUT["status"]]
    np.testing.assert_array_equal(x["dose"], ABOUT["dose"])


def test_a_stray_note_is_no_coordinate_and_a_slip_is_named(tmp_path):
    table = X.drop_vars("seen").to_dataframe().reset_index()
    table.loc[7, ["note", "status"]] = "haemolysed", "Ill"
    table.to_csv(tmp_path / "long.csv", index=False)
    with pytest.warns(UserWarning, match="'status' is left out, since patient 'a' has both 'Ill'"):
        x = wf.read(tmp_path / "long.csv", modes=["patient", "gene", "day"], value="level")
    assert {*x.coords} - {*x.dims} == {"age", "dose", "smokes"}


def test_times_with_a_zone_are_text():
    times = pd.date_range("2020", periods=4, tz="UTC")
    table = wf.cp(X.assign_coords(patient=times, when=("patient", times)), 1).loadings(0)
    assert table.index[1] == table["when"].iloc[1] == "2020-01-02 00:00:00+00:00"
