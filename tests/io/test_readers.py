"""MATLAB, HDF5 and AnnData files."""

import struct
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from scipy.io.matlab import MatlabObject

import warpfit as wf
from warpfit.io.arrays import read_labelled
from warpfit.io.paths import ReadOptions

X = np.arange(24.0).reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_7_3(path, **variables):
    """As MATLAB does: after a header of 512 bytes, with the axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if isinstance(value, MatlabObject):
                node = file.create_group(name)
                for field in value.dtype.names:
                    node[field] = np.atleast_2d(value[field].item()).T
                    node[field].attrs["MATLAB_class"] = np.bytes_("double")
                node.attrs["MATLAB_class"] = np.bytes_(value.classname)
                continue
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
        b"gene,a,b\nx,1,2\n" * 30,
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


def matlab_object(kind, **fields):
    record = np.empty((1, 1), [(name, object) for name in fields])
    record[0, 0] = tuple(np.asarray(value, float) for value in fields.values())
    return MatlabObject(record, kind)


@pytest.mark.parametrize("save", [save_5, save_7_3])
def test_the_tensor_toolboxs_objects_are_tensors(save):
    save("m.mat", X=(dense := matlab_object("tensor", data=X, size=X.shape)))
    np.testing.assert_equal(wf.read("m.mat"), X)
    save("m.mat", X=dense, a=X[0])
    with pytest.raises(ValueError, match=r"several arrays.*X \(2, 3, 4\), a \(3, 4\)|a .*X "):
        wf.read("m.mat")
    fields = {"subs": [[1, 2, 3], [2, 1, 1]], "vals": [[7.5], [1]], "size": [2, 3, 4]}
    save("m.mat", X=matlab_object("sptensor", **fields))
    found = wf.read("m.mat")
    assert (found.shape, found.nnz, found.toarray()[0, 1, 2]) == ((2, 3, 4), 2, 7.5)
    save_5("m.mat", X=fields, v=matlab_object("sptensor", subs=[[1]], vals=[[1]], size=[3]))
    assert np.array_equal(wf.read("m.mat").toarray(), found.toarray())


def element(kind, content):
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)


def variable(kind, *parts):
    return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))


def opaque(name):
    """As MATLAB saves a string, a table or a datetime: a reference to an object."""
    sizes = element(5, struct.pack("<2i", 6, 1))
    reference = variable(13, sizes, element(1, b""), element(6, bytes(24)))
    return variable(17, *(element(1, text) for text in (name, b"MCOS", b"string")), reference)


def test_strings_and_tables_beside_an_array_are_passed_over():
    scipy.io.savemat("m.mat", {"X": X})
    header, x = (whole := Path("m.mat").read_bytes())[:128], whole[128:]
    one, names = element(5, struct.pack("<2i", 1, 1)), element(1, b"note\0\0\0\0X".ljust(16, b"\0"))
    length = struct.pack("<HHi", 5, 4, 8)
    inside = variable(2, one, element(1, b"data"), length, names, opaque(b""), x)
    for content in (opaque(b"note") + x + opaque(b"when"), inside):
        Path("m.mat").write_bytes(header + content)
        np.testing.assert_equal(wf.read("m.mat"), X)


def test_a_file_that_crashes_scipy_gives_an_error():
    scipy.io.savemat("m.mat", {"X": X})
    whole = Path("m.mat").read_bytes()
    Path("m.mat").write_bytes(whole.replace(struct.pack("<II", 9, 192), struct.pack("<II", 0, 192)))
    with pytest.raises(ValueError, match=r"cannot read m.mat: it is damaged"):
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
    assert read_labelled([Path("m.h5ad")], ReadOptions("layers/counts")).labels[1].tolist() == [
        *"wxyz"
    ]
    with h5py.File("m.h5ad", "r+") as file:
        file["layers/counts/indices"][0] = 99
    with pytest.raises(ValueError, match="indices"):
        wf.read("m.h5ad", key="layers/counts")


@pytest.mark.filterwarnings("ignore")
def test_a_categorical_index_reads_as_in_anndata():
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(X[0])
    cells.var.index = pd.CategoricalIndex(["b", "a", "b", "c"], name="symbol")
    cells.write_h5ad("m.h5ad")
    with h5py.File("m.h5ad") as file:
        assert "codes" in file["var/symbol"]
    assert wf.read("m.h5ad")["var"].values.tolist() == [*anndata.read_h5ad("m.h5ad").var_names]


def test_texts_on_which_hdf5_never_ends_give_an_error():
    with h5py.File("m.h5", "w") as file:
        file["x"] = X
        file["x"].attrs["encoding-type"] = "array"
    whole = bytearray(Path("m.h5").read_bytes())
    heap = whole.index(b"GCOL")
    whole[heap + 16 : heap + 32] = bytes(16)  # an object of no size, which it never gets past
    Path("m.h5").write_bytes(whole)
    with pytest.raises(ValueError, match="it is damaged"):
        wf.read("m.h5")
