import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import warpfit as wf
from tests.sparse import random_csr

HEAD = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = HEAD + "% a comment\n2 3 2\n1 1 1.5\n2 3 -2e1\n"


def read_text(text, folder):
    (folder / "x.mtx").write_bytes(text if isinstance(text, bytes) else text.encode())
    return wf.read(folder / "x.mtx")


def assert_equal(found, expected):
    assert (sp.issparse(found), found.dtype) == (sp.issparse(expected), expected.dtype)
    assert (sp.csr_array(found) != sp.csr_array(expected)).nnz == 0


def test_published_examples(data, tmp_path):
    paths = sorted((data / "sparse/formats").glob("*.mtx"))
    assert len(paths) == 12
    for path in paths:
        (tmp_path / "x.mtx.gz").write_bytes(gzip.compress(path.read_bytes()))
        for found in (wf.read(path), wf.read(tmp_path / "x.mtx.gz")):
            assert_equal(found, scipy.io.mmread(path, spmatrix=False))


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("form", [np.asarray, sp.coo_array])
def test_what_scipy_writes(symmetry, form, tmp_path):
    x = random_csr((6, 6), 20, dtype=np.complex128).toarray()
    x = (
        x
        + {"general": 0, "symmetric": x.T, "skew-symmetric": -x.T, "hermitian": x.T.conj()}[
            symmetry
        ]
    )
    scipy.io.mmwrite(tmp_path / "x.mtx", form(x), symmetry=symmetry)
    assert_equal(wf.read(tmp_path / "x.mtx"), form(x))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n").rstrip("\n"),
        CLEAN.replace(" ", "\t").upper(),
        CLEAN.replace("1.5\n", "+1.5 % why\n% more\n"),
        CLEAN.replace("a comment", "caf\xe9").encode("latin-1"),
        CLEAN.replace("2 3 2\n1 1 1.5", "2 3 3\n1 1 1\n1 1 .5"),
    ],
)
def test_text_as_people_save_it(text, tmp_path):
    found = read_text(text, tmp_path)
    assert isinstance(found, sp.csr_array)
    assert found.toarray().tolist() == [[1.5, 0, 0], [0, 0, -20]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("1.5", "1,5"), "line 4 is '1 1 1,5'"),
        (CLEAN.replace("1.5", "1.5D+02"), r"1\.5D\+02.*like 1\.5e3"),
        (CLEAN.replace("1.5", "1.5 2"), "line 4.*row.*column.*value"),
        (CLEAN.replace("1 1 1.5", "1 1.5"), "line 4.*row.*column.*value"),
        (CLEAN.replace("real", "integer"), r"line 4.*value \(a whole"),
        (CLEAN.replace("1 1 1.5", "0 0 1.5"), "count from 1"),
        (CLEAN.replace("2 3 2", "2 2 2"), r"entry 2 is at \(2, 3\)"),
        (CLEAN.replace("2 3 2", "2 3 99999999999999"), "but it has 2"),
        (CLEAN.replace("2 3 2", "2 3"), "size line"),
        (CLEAN.replace("general", "symmetric"), "not square"),
        (HEAD.replace("general", "symmetric") + "2 2 2\n1 2 3\n2 1 3\n", "both triangles"),
        (HEAD.replace("general", "skew-symmetric") + "2 2 1\n1 1 3\n", "diagonal"),
        (gzip.compress(CLEAN.encode(), mtime=0), "is gzipped"),
        (CLEAN.replace("matrix", "vector"), "'vector'"),
        (CLEAN.encode("utf-16"), "not UTF-8.*utf-16"),
        (HEAD + "2000000000 2000000000 1\n1 1 1\n", "limit is 268,435,456 more rows"),
        ("", "it is empty"),
    ],
)
def test_bad_text_is_refused_with_its_cause(text, words, tmp_path):
    with pytest.raises(ValueError, match=rf"cannot read .*x\.mtx.*{words}"):
        read_text(text, tmp_path)


@pytest.mark.parametrize("content", [CLEAN.encode(), gzip.compress(CLEAN.encode(), mtime=0)[:-9]])
def test_damaged_gzip(content, tmp_path):
    (tmp_path / "x.mtx.gz").write_bytes(content)
    with pytest.raises(ValueError, match="cannot read"):
        wf.read(tmp_path / "x.mtx.gz")


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_npz(format, tmp_path):
    x = random_csr((6, 8), 20)
    sp.save_npz(tmp_path / "x.npz", sp.csr_matrix(x).asformat(format))
    found = wf.read(tmp_path / "x.npz")
    assert isinstance(found, sp.sparray)
    assert_equal(found, x)


@pytest.mark.parametrize(
    "change", [{"indices": [0, 9]}, {"indptr": [0, 9, 0]}, {"format": "odd"}, {"shape": [5]}]
)
def test_damaged_scipy_npz(change, tmp_path):
    parts = {
        "format": "csr",
        "shape": [2, 2],
        "data": [1, 2],
        "indices": [0, 1],
        "indptr": [0, 1, 2],
    }
    np.savez(tmp_path / "x.npz", **parts | change)
    with pytest.raises(ValueError, match="sparse matrix is damaged"):
        wf.read(tmp_path / "x.npz")


@pytest.mark.parametrize("name", ["x.tns", "x.TNS.gz"])
def test_frostt(name, tmp_path):
    text = "\ufeff# a comment\r\n\r\n1 1 2\t1.5\r\n2 3 1 -2 # why\r\n1.0e+00 1 2 1e0".encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    expected = np.zeros((2, 3, 2))
    expected[0, 0, 1], expected[1, 2, 0] = 2.5, -2
    assert np.array_equal(wf.read(tmp_path / name).toarray(), expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 1 1 2\n\n1 2 3\n", "line 3 is '1 2 3'"),
        ("1 1 1 2,5\n", "line 1.*like 1.5e3"),
        ("1,1,1,2\n", "between spaces"),
        ("i j k v\n1 1 1 5\n", "line 1 is 'i j k v'"),
        ("title\n1 1 1 5\n", "Remove any header"),
        ("3\n2 2 2\n1 3 1 5\n", "entry 1 lies outside"),
        ("sptensor\n3\n2 2 2\n2\n1 1 1 5\n", "promises 2 entries, but it has 1"),
        ("tensor\n2\n2\n1\n2\n", "line 3 is '2', but its header must give 2 sizes"),
        ("0 1 1 2\n", "count from 1"),
        ("1 1 1 2\n1 1.5 1 2\n", "entry 2 has the index 1.5"),
        ("# nothing\n", "no entries"),
    ],
)
def test_bad_frostt(text, words, tmp_path):
    (tmp_path / "x.tns").write_text(text)
    with pytest.raises(ValueError, match=words):
        wf.read(tmp_path / "x.tns")


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("x.tns", "sptensor\n3\n2 3 4\n2\n"),
        ("x.sptensor", "sptensor\n3 \n2 3 4 \n2 \n"),
        ("x.txt", "sptensor\r\n3\r\n2 3 4\r\n2\r\n"),
        ("x.tns", "3\n2 3 4\n"),
        ("x.tns", "3 2\n2 3 4\n"),
    ],
)
def test_a_header_gives_a_tensors_shape(name, header, tmp_path):
    (tmp_path / name).write_text(header + "1 2 3 7.5\n2 1 1 1\n")
    found = wf.read(tmp_path / name)
    assert (found.shape, found.nnz, found.toarray()[0, 1, 2]) == ((2, 3, 4), 2, 7.5)


def test_a_first_line_of_sizes_is_no_entry(tmp_path):
    (path := tmp_path / "x.tns").write_text("2 3 4 2\n1 1 1 5\n1 2 3 0.5\n")
    with pytest.warns(UserWarning, match="line 1 is taken as the sizes"):
        found = wf.read(path)
    assert (found.shape, found.data.tolist()) == ((2, 3, 4), [5, 0.5])


@pytest.mark.parametrize(("name", "text"), [("x.tns", "1 1 1.5\n2 3 -20\n"), ("x.mtx", CLEAN)])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_an_encoding_is_named_and_never_guessed(name, text, encoding, tmp_path):
    (path := tmp_path / name).write_text(text.replace("real", "float"), encoding)
    with pytest.raises(ValueError, match=r"not UTF-8 text.*--encoding"):
        wf.read(path)
    assert wf.read(path, encoding=encoding).toarray().tolist() == [[1.5, 0, 0], [0, 0, -20]]
