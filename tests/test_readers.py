"""Tables, MATLAB, HDF5 and AnnData files."""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import warpfit as wf
from warpfit.io.arrays import read_labelled

X = np.arange(24.0).reshape(2, 3, 4)
MATRIX = "gene,007,NA,1.50\nSEPT2,1.5,,-3e2\nNone,4,5,6\n"
LONG = "note,gene,time,expr\nx,NA,0.50,1.5\ny,NA,10,NA\nz,007,10,3\n"
COLUMNS = {"modes": ["gene", "time"], "value": "expr"}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_text(text, name="t.csv", **options):
    content = text if isinstance(text, bytes) else text.encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return wf.read(name, **options)


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [
        (MATRIX, "t.csv", {}),
        ("\ufeff" + MATRIX.replace("\n", "\r\n"), "T.CSV.gz", {}),
        ("\n,,,\n" + MATRIX.replace("\n", "\n \n,,,\n"), "t.csv", {}),
        (MATRIX.replace("\n", ",,\n"), "t.csv", {}),
        (MATRIX.replace(",,", ", #N/A ,").replace("SEPT2", '"SEPT2"')[:-1], "t.csv", {}),
        (MATRIX.removeprefix("gene,").replace(",", "\t"), "t.tsv", {}),
        (MATRIX.replace(",", ";").replace("1.5;", "1,5;"), "t.csv", {"sep": ";", "decimal": ","}),
    ],
    ids=["clean", "windows", "empty rows", "empty columns", "quotes", "R", "european"],
)
def test_a_matrix_keeps_its_labels_as_typed(text, name, options):
    found = read_text(text, name, **options)
    np.testing.assert_equal(found.values, [[1.5, np.nan, -300], [4, 5, 6]])
    labels = [found[dim].values.tolist() for dim in found.dims]
    assert labels == [["SEPT2", "None"], ["007", "NA", "1.50"]]


def test_absent_rows_of_a_long_table_are_missing_cells():
    found = read_text(LONG, **COLUMNS)
    np.testing.assert_equal(found.values, [[1.5, np.nan], [np.nan, 3]])
    assert {dim: found[dim].values.tolist() for dim in found.dims} == {
        "gene": ["NA", "007"],
        "time": ["0.50", "10"],
    }


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "it is empty"),
        ("\n,,\n", {}, "it is empty"),
        ("gene,a\n", {}, "no rows"),
        (MATRIX.replace(",", ";"), {}, "semicolons.*--sep"),
        (MATRIX.replace(",", "\t"), {}, "tabs"),
        (MATRIX.replace("1.5,", '"1,5",'), {}, "line 2 has '1,5' in column '007'.*decimal commas"),
        (MATRIX.replace("1.5,", "1,5,"), {}, "line 2 has 5 fields.*decimal comma"),
        (MATRIX, {"decimal": ","}, "must have no point"),
        ("Results\n" + MATRIX, {}, "line 1 is a title"),
        ("Results,,,\n" + MATRIX, {}, "is a title"),
        ("Results, 2024\n" + LONG, COLUMNS, "is a title"),
        (MATRIX[:-4], {}, "line 3 has 3 fields.*cut short"),
        (MATRIX + '"A,1', {}, "quotes"),
        (MATRIX.encode("utf-16"), {}, "not UTF-8"),
        (MATRIX.replace("None", "µ").encode("cp1252"), {}, "not UTF-8"),
        ("Plate 1, OD600\nwell,0,30\nA1,1,2\n", {}, "is a title"),
        ("gene,a\nx,1,5\ny,3,25\n", {}, "decimal commas"),
        ("1,2\n3,4\n", {}, "seems to have no labels"),
        (MATRIX, {"key": "x"}, "leave out the key"),
        (LONG.replace("007", "CD4"), {}, "long table.*--modes"),
        (LONG, {"modes": ["gene", "time"]}, "needs two or more modes and a value"),
        (LONG, COLUMNS | {"value": "Expr"}, "no column 'Expr'"),
        (LONG, COLUMNS | {"value": "time"}, "different columns"),
        (LONG.replace("note", "gene"), COLUMNS, "2 columns named 'gene'"),
        (LONG + "w,NA,10,7\n", COLUMNS, "lines 3 and 5 both have gene 'NA', time '10'"),
        (LONG + "w,,10,7\n", COLUMNS, "line 5 has no label in column 'gene'"),
        (LONG + "w,A,10,<0.1\n", COLUMNS, "line 5 has '<0.1'"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(text, options, cause):
    with pytest.raises(ValueError, match=f"cannot read t.csv: .*{cause}"):
        read_text(text, **options)


def test_doubtful_labels_give_a_warning():
    with pytest.warns(UserWarning, match="'a' holds numbers, but is taken as the rows' labels"):
        read_text("a,b\n1.5,2\n3.5,4\n")
    with pytest.warns(UserWarning, match="taken as the columns' labels"):
        read_text("x,1.5,2.5,0.1\ny,3,4,5\n")
    with pytest.warns(UserWarning, match="differ only by spaces"):
        read_text(LONG + "w,007 ,10,7\n", **COLUMNS)


def test_a_long_table_whose_modes_are_identifiers_is_refused():
    text = "a,b,c,d,v\n" + "".join(f"{i},{i},{i},{i},1\n" for i in range(3000))
    with pytest.raises(MemoryError, match="column of labels"):
        read_text(text, modes=[*"abcd"], value="v")


def save_7_3(path, **variables):
    """As MATLAB does: after a header of 512 bytes, with the axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if sp.issparse(value):
                node, value = file.create_group(name), value.tocsc()
                node.update(
                    data=value.data, ir=value.indices.astype("u8"), jc=value.indptr.astype("u8")
                )
                node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            elif isinstance(value, str):
                node = file.create_dataset(name, data=np.full((2, 9), 65, "u2"))
            else:
                node = file.create_dataset(name, data=np.atleast_2d(value).T)
            node.attrs["MATLAB_class"] = np.bytes_("char" if isinstance(value, str) else "double")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_5(path, **variables):
    scipy.io.savemat(path, variables, do_compression=True)


def save_hdf5(path, **variables):
    with h5py.File(path, "w") as file:
        file.update(variables)


FORMATS = [("m.mat", save_5), ("m.mat", save_7_3), ("m.h5", save_hdf5)]


@pytest.mark.parametrize(("name", "save"), FORMATS)
def test_the_only_tensor_needs_no_key(name, save):
    save(name, x=X, time=np.arange(4.0), count=3.0, note="hello")
    np.testing.assert_equal(wf.read(name), X)
    save(name, x=X, y=X[0])
    np.testing.assert_equal(wf.read(name, key="y"), X[0])
    for key, cause in [(None, "several arrays"), ("z", "no array of numbers 'z'")]:
        with pytest.raises(ValueError, match=rf"{cause}.*x \(2, 3, 4\), y \(3, 4\)"):
            wf.read(name, key=key)


@pytest.mark.parametrize("save", [save_5, save_7_3])
def test_matlabs_sparse_matrices(save):
    save("m.mat", a=sp.csr_array(X[0]))
    np.testing.assert_equal(wf.read("m.mat").toarray(), X[0])


@pytest.mark.parametrize(("name", "save"), FORMATS)
def test_cut_empty_and_foreign_files_are_refused(name, save):
    save(name, x=np.random.default_rng(0).random((20, 20)))
    whole = Path(name).read_bytes()
    for content in [
        b"",
        MATRIX.encode() * 9,
        *(whole[:n] for n in (5, 128, 140, 600, len(whole) - 9)),
    ]:
        Path(name).write_bytes(content)
        with pytest.raises(ValueError, match=f"cannot read {name}: it (is|holds no)"):
            wf.read(name)


def test_an_array_within_a_structure_is_found():
    save_5("m.mat", data={"raw": {"X": X}, "note": "hello"}, wavelengths=np.arange(5.0))
    np.testing.assert_equal(wf.read("m.mat"), X)
    np.testing.assert_equal(wf.read("m.mat", key="data.raw.X"), X)
    save_5("m.mat", data=np.array([X, "hello"], object), wavelengths=np.arange(5.0))
    with pytest.raises(ValueError, match="no matrix or tensor by itself"):
        wf.read("m.mat")


def test_hdf5_links_are_followed_and_fill_values_are_mentioned():
    with h5py.File("m.h5", "w") as file:
        file["a/x"], file["y"] = X, h5py.SoftLink("/a/x")
        file["a/x"].attrs["_FillValue"] = -9999
    with pytest.warns(UserWarning, match="_FillValue"):
        np.testing.assert_equal(wf.read("m.h5", key="/y"), X)


def test_a_header_that_claims_too_much_is_refused():
    with h5py.File("m.h5", "w") as file:
        file.create_dataset("x", (10**7, 10**7), "f8", chunks=(9, 9))
    with open("m.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
        np.lib.format.write_array_header_1_0(file, header)
    for name in ("m.h5", "m.npy"):
        with pytest.raises(MemoryError, match=f"cannot read {name}: .*10000000"):
            wf.read(name)


def test_anndata_gives_its_matrix_and_names():
    counts = sp.csr_array(X[0])
    with h5py.File("m.h5ad", "w") as file:
        file["X"], file["obsm/X_pca"] = X[1], X[0]
        layer = file.create_group("layers/counts")
        layer.update(data=counts.data, indices=counts.indices, indptr=counts.indptr)
        layer.attrs.update({"encoding-type": "csr_matrix", "shape": counts.shape})
        file["obs/cell"], file["var/_index/values"] = ["a", "b", "µ"], [*"wxyz"]
        file["obs"].attrs["_index"], file["var"].attrs["_index"] = "cell", "_index"
    found = wf.read("m.h5ad")
    np.testing.assert_equal(found.values, X[1])
    assert (found["obs"].values.tolist(), found["var"].values.tolist()) == ([*"abµ"], [*"wxyz"])
    np.testing.assert_equal(wf.read("m.h5ad", key="layers/counts").toarray(), X[0])
    assert read_labelled(Path("m.h5ad"), "layers/counts").labels[1].tolist() == [*"wxyz"]
    with h5py.File("m.h5ad", "r+") as file:
        file["layers/counts/indices"][0] = 99
    with pytest.raises(ValueError, match="indices"):
        wf.read("m.h5ad", key="layers/counts")
