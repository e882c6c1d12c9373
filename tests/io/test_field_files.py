"""The files and containers of particular fields: 10x, GCT, NetCDF, libsvm, AnnData and pyttb."""

import gzip
import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
from sklearn.datasets import dump_svmlight_file

import warpfit as wf
from tests.helpers import blobs, dense_model, distance, low_rank

COUNTS = np.random.default_rng(0).poisson(1.0, (6, 4))  # cells × genes
BARCODES, IDS = [f"AC{i}-1" for i in range(6)], [f"ENSG{i}" for i in range(4)]
SYMBOLS, UNIQUE = ["NA", "CD4", "CD4", "CD4-1"], ["NA", "CD4", "CD4-2", "CD4-1"]
X = low_rank((4, 5, 6), 2, noise=0.05)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_folder(version, prefix=""):
    Path("run").mkdir(exist_ok=True)
    opener, end = (gzip.open, ".gz") if version == 3 else (open, "")
    genes = [IDS, SYMBOLS, *[["Gene Expression"] * 4] * (version == 3)]
    with opener(f"run/{prefix}matrix.mtx{end}", "wb") as file:
        scipy.io.mmwrite(file, sp.coo_array(COUNTS.T))
    for name, columns in [
        ("barcodes", [BARCODES]),
        ("genes" if version == 2 else "features", genes),
    ]:
        with opener(f"run/{prefix}{name}.tsv{end}", "wt") as file:
            file.writelines("\t".join(row) + "\n" for row in zip(*columns, strict=True))
    return "run"


def save_h5(version, genomes=("GRCh38",)):
    matrix = sp.csc_array(COUNTS.T)
    texts = {"barcodes": BARCODES, "genes": IDS, "gene_names": SYMBOLS}
    if version == 3:
        texts = {"barcodes": BARCODES, "features/id": IDS, "features/name": SYMBOLS}
        texts["features/feature_type"] = ["Gene Expression"] * 4
    with h5py.File("run.h5", "w") as file:
        for name in ["matrix"] if version == 3 else genomes:
            group = file.create_group(name)
            group.update({part: getattr(matrix, part) for part in ("data", "indices", "indptr")})
            group.update({name: np.bytes_(text) for name, text in texts.items()}, shape=(4, 6))
    return "run.h5"


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("save", [save_folder, save_h5])
def test_counts_from_10x_are_cells_by_genes(save, version):
    pytest.importorskip("anndata")
    found = wf.read(save(version))
    np.testing.assert_equal(found.X.toarray(), COUNTS)
    assert ([*found.obs_names], [*found.var_names], [*found.var.gene_ids]) == (
        BARCODES,
        UNIQUE,
        IDS,
    )


def test_the_command_names_cells_and_genes_without_anndata(warpfit, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    for source in ([save_folder(3)], ["run/matrix.mtx.gz", "--transpose"], [save_h5(2)]):
        assert warpfit("nmf", *source, "-r", 1, "-o", "m", "--export", "out")[0] == 0
        assert wf.load("m").feature_names_in_.tolist() == UNIQUE
        assert pd.read_csv("out/factor-0-obs.csv").obs.tolist() == BARCODES
    assert wf.read("run/matrix.mtx.gz").shape == (4, 6)
    with pytest.raises(ModuleNotFoundError, match=r"extra \[anndata\]"):
        wf.read("run")


def test_a_key_chooses_among_samples_and_genomes():
    pytest.importorskip("anndata")
    save_folder(2, "a_"), save_folder(3, "b_"), save_h5(2, ["hg19", "mm10"])
    for path, key in [("run", "b_"), ("run.h5", "mm10")]:
        with pytest.raises(ValueError, match=f"--key.*'{key}'"):
            wf.read(path)
        assert wf.read(path, key=key).shape == (6, 4)
    Path("run/a_barcodes.tsv").write_text("AC-1\n")
    with pytest.raises(ValueError, match="1 barcodes and 4 features, but its matrix has 6"):
        wf.read("run", key="a_")


@pytest.mark.parametrize(
    "text",
    [
        "#1.2\n2\t2\nName\tDescription\t1\t2\nCD4\tna\t1.5\t\n007\ta, b\t3\t4\n",
        "#1.3\t\n2\t2\t0\t1\nid\t1\t2\nsex\tf\tm\nCD4\t1.5\tNaN\n007\t3\t4\n",
    ],
)
def test_gct(text):
    Path("x.gct").write_text(text)
    labels = {"gene": ["CD4", "007"], "sample": ["1", "2"]}
    assert wf.read("x.gct").equals(xr.DataArray([[1.5, np.nan], [3, 4]], labels))
    Path("x.gct").write_text(text[: text.index("007")])
    with pytest.raises(ValueError, match="promises 2 genes"):
        wf.read("x.gct")


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_netcdf_keeps_its_labels_and_applies_its_codes(engine, warpfit):
    pytest.importorskip(engine)
    labels = {"time": pd.date_range("2024-01-01", periods=4), "site": [*"abcde"]}
    x = xr.DataArray(np.where(X > 0.9, np.nan, X.round(2)), labels, ["time", "site", "depth"])
    data = xr.Dataset({"heat": x, "time_bounds": (("time", "end"), np.zeros((4, 2)))})
    data.time.attrs["bounds"] = "time_bounds"
    packed = {"heat": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -999}}
    packed["time"] = {"units": "days since 2024-01-01"}
    data.to_netcdf("x.nc", engine=engine, encoding=packed)
    xr.testing.assert_allclose(wf.read("x.nc"), x)
    facts = json.loads(warpfit("cp", "x.nc", "-r", 2, "--center", "site", "--json")[1])
    assert facts["modes"] == ["time", "site", "depth"]

    times = ("time", np.arange(4), {"units": "days since 0001-01-01", "calendar": "360_day"})
    xr.Dataset({"a": x, "b": x}).assign_coords(time=times).to_netcdf("x.nc", engine=engine)
    with pytest.raises(ValueError, match=r"several arrays.*a \(4, 5, 6\), b"):
        wf.read("x.nc")
    np.testing.assert_equal(wf.read("x.nc", key="b").values, x.values)


def test_netcdfs_groups_and_unwritten_cells():
    pytest.importorskip("h5netcdf")
    x = xr.DataArray(np.where(X > 0.9, 9.969209968386869e36, X).astype("f4"), name="heat")
    x.to_netcdf("x.nc", group="run", engine="h5netcdf", encoding={"heat": {"_FillValue": None}})
    np.testing.assert_equal(wf.read("x.nc").values, np.where(X > 0.9, np.nan, X).astype("f4"))


@pytest.mark.parametrize("name", ["x.libsvm", "heart_scale", "x.txt"])
def test_libsvm(name, warpfit):
    x, y = blobs(60, 4, 2, spread=0.1)
    x[:50, 3] = 0
    dump_svmlight_file(x, 2 * y - 1, name, zero_based=False)
    np.testing.assert_allclose(wf.read(name).toarray(), x)
    np.testing.assert_equal(wf.read(name, key="y"), 2 * y - 1)
    assert warpfit("train", name, "--target", "y", "--model", "svm", "-o", "m")[0] == 0
    dump_svmlight_file(x[:50], 2 * y[:50] - 1, name, zero_based=False)  # with a column fewer
    facts = json.loads(warpfit("predict", "m", name, "--json")[1])
    assert (facts["accuracy"], {*facts["predictions"]}) == (1, {"-1", "1"})


def test_the_tensor_toolboxs_text_and_tensors(device):
    pyttb = pytest.importorskip("pyttb")
    x = np.where(X > 0.3, X, 0)
    expected = dense_model(wf.cp(x, 2))
    for tensor in (pyttb.tensor(x), pyttb.tensor(x).to_sptensor()):
        pyttb.export_data(tensor, "x.tns")
        found = wf.read("x.tns")
        np.testing.assert_equal(found.toarray() if sp.issparse(found) else found, x)
        assert distance(dense_model(wf.cp(tensor, 2, device=device)), expected) < 1e-6
    weights, factors = wf.cp(x, 2)
    found = wf.cp(x, 2, init=pyttb.ktensor(factors, weights), max_iter=1, tol=0)
    assert distance(dense_model(found), expected) < 1e-3


def test_pydatas_sparse_tensors():
    sparse = pytest.importorskip("sparse")
    x = np.where(X > 0.3, X, 0)
    tensor, expected = sparse.COO.from_numpy(x), wf.tucker(x, 2)
    named = xr.DataArray(tensor, {"site": [*"abcd"]}, ["site", "b", "c"])
    for given in (tensor, named):
        assert distance(dense_model(model := wf.tucker(given, 2)), dense_model(expected)) < 1e-6
    assert distance(model.transform(named[::-1], "b"), model.transform(x, 1)) < 1e-12
    assert (
        distance(wf.mttkrp(tensor, expected.factors, 0), wf.mttkrp(x, expected.factors, 0)) < 1e-12
    )
    assert distance(wf.spgemm(tensor[0], tensor[0].T).toarray(), x[0] @ x[0].T) < 1e-12
    with pytest.raises(ValueError, match=r"absent cells of x are nan.*mask='stored'"):
        wf.cp(sparse.COO.from_numpy(x, fill_value=np.nan), 2)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("backed", [False, True])
def test_whatever_takes_a_matrix_takes_an_anndata(form, backed):
    anndata = pytest.importorskip("anndata")
    x = COUNTS + 0.0
    cells = anndata.AnnData(form(x), {"obs_names": BARCODES}, {"var_names": IDS})
    backwards = cells[:, ::-1]
    if backed:
        cells.write_h5ad("x.h5ad")
        cells = anndata.read_h5ad("x.h5ad", "r")
    model = wf.cp(cells, 2, nonnegative=["var"], tol=1e-3)
    assert (model.mode_names, model.labels[1].tolist()) == (("obs", "var"), IDS)
    assert distance(model.transform(backwards), model.transform(x)) < 1e-12
    assert wf.consensus_nmf(cells, 1, n_init=3).sample_names.tolist() == BARCODES
    assert (
        wf.select_rank(cells, [1], model="nmf", n_init=2).models[1].feature_names_in_[0] == IDS[0]
    )
    for estimator in (wf.NMF(1), wf.KMeans(2, random_state=0)):
        expected = estimator.fit(x).transform(x)
        assert distance(estimator.fit(cells).transform(cells), expected) < 1e-6
        assert estimator.feature_names_in_.tolist() == IDS
        with pytest.raises(ValueError, match="same order"):
            estimator.transform(backwards)
