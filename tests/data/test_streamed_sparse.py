"""Sparse data that passes through the device in slabs."""

import errno
from pathlib import Path
from unittest.mock import Mock

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from tests.helpers import distance, python
from tests.large import MATRIX, SPARSE_FITS, X, cp, difference, fitted, nmf, thinned
from warpfit.data.operands import shelf, streamed_sparse
from warpfit.data.operands.make.sparse import SparseBuilder

SPARSE = thinned(MATRIX)


@pytest.fixture
def passes(monkeypatch):
    """Lists the number of slabs in each pass."""
    counts, parts = [], streamed_sparse.StreamedSparseOperand.parts

    def counted(self):
        counts.append(len(self.slabs))
        return parts(self)

    monkeypatch.setattr(streamed_sparse.StreamedSparseOperand, "parts", counted)
    return counts


@pytest.fixture
def streaming(monkeypatch, passes):
    """Runs a job with its entries in about three slabs."""

    def run(job, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(SparseBuilder, "_fits_on_device", lambda _: False)
            patch.setattr(SparseBuilder, "_slab_size", lambda self: self._count // 3 + 20)
            patch.setattr("warpfit.data.operands.make.sparse._DENSE_COPIES", np.inf)
            result = job(*arguments, **options)
        assert min(passes) > 2
        return result

    return run


@pytest.mark.parametrize("name", SPARSE_FITS)
def test_a_streamed_fit_is_the_held_one(name, streaming, device):
    found = streaming(fitted, f"sparse {name}", device=device)
    assert difference(found, fitted(f"sparse {name}", device=device)) < 1e-7


def backed(x, path=Path("x.h5ad")):
    anndata.AnnData(x).write_h5ad(path)
    return anndata.read_h5ad(path, backed="r")


FORMS = {
    "csr": sp.csr_array,
    "csc": sp.csc_matrix,
    "bsr": lambda x: sp.bsr_array(x, blocksize=(1, 1)),
    "torch coo": lambda x: torch.sparse_coo_tensor(np.array(x.coords), x.data, x.shape),
    "torch csr": lambda x: torch.tensor(x.toarray()).to_sparse_csr(),
    "backed csr": lambda x: backed(x.tocsr()),
    "backed csc": lambda x: backed(x.tocsc()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("x", [SPARSE, SPARSE.T], ids=["tall", "wide"])
def test_every_form_streams(form, x, streaming, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given, expected = FORMS[form](x), nmf(x.toarray(), max_iter=4)
    assert difference(streaming(nmf, given, max_iter=4, device=device), expected) < 1e-7
    assert difference(nmf(given, max_iter=4, device=device), expected) < 1e-7


def test_huge_values_and_empty_slabs(streaming, device):
    x = np.where(np.arange(len(X))[:, None, None] < 12, 0, 1e200 * thinned(X).toarray())
    found = streaming(cp, sp.coo_array(x), device=device)
    assert difference(found, cp(sp.coo_array(x), device=device)) < 1e-7


@pytest.mark.parametrize(("value", "words"), [(-1, "-1 at"), (np.inf, "infinity.* at")])
def test_a_bad_entry_is_found_in_its_place(value, words, streaming):
    x = SPARSE.toarray()
    x[58, 7] = value
    with pytest.raises(ValueError, match=rf"{words} \[58, 7\]"):
        streaming(nmf, sp.csc_array(x))


def test_max_memory_makes_a_stream(passes, device):
    x = sp.random_array((3000, 400), density=0.1, format="csr", rng=0)
    held = nmf(x, max_iter=4, device=device)
    assert not passes
    assert difference(nmf(x, max_iter=4, device=device, max_memory="4MB"), held) < 1e-7
    assert min(passes) > 2
    with pytest.raises(MemoryError, match="needs at least"):
        nmf(x, max_memory="20kB", device=device)


@pytest.mark.parametrize(("part", "words"), [("indices", "is damaged"), ("indptr", "do not make")])
def test_a_damaged_backed_file(part, words, warpfit):
    anndata.AnnData(SPARSE.tocsr()).write_h5ad("x.h5ad")
    with h5py.File("x.h5ad", "r+") as file:
        file["X"][part][30] = 10**6
    status, _, errors = warpfit("nmf", "x.h5ad", "-r", 2, "--json")
    assert (status, words in errors, errors.count("\n")) == (1, True, 1)


def test_a_full_disk_names_the_remedy(streaming, monkeypatch):
    file = Mock(**{"write.side_effect": OSError(errno.ENOSPC, "No space left on device")})
    monkeypatch.setattr(shelf.tempfile, "TemporaryFile", lambda: file)
    with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
        streaming(nmf, SPARSE, device="cpu")


BOUNDED = """
import re, threading, time, anndata, scipy.sparse, warpfit as wf

def anonymous():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

def watch():
    while True:
        seen.append(anonymous())
        time.sleep(0.002)

x = anndata.read_h5ad("x.h5ad", backed="r")
options = {"init": "random", "max_iter": 2, "tol": 0, "device": "cpu", "random_state": 0}
wf.NMF(3, max_memory="2MB", **options).fit(x.X[:300])
kept_open = [x.X.group[part] for part in ("data", "indices")]
for part in kept_open:  # HDF5's cache of chunks belongs to the user's file
    [part[first : first + 10**5].max() for first in range(0, len(part), 10**5)]
seen = [anonymous()]
threading.Thread(target=watch, daemon=True).start()
print(wf.NMF(3, max_memory="24MB", **options).fit(x).reconstruction_err_, max(seen) - seen[0])
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_backed_file_is_never_read_whole(tmp_path):
    rows = sp.random_array((200, 2000), density=0.2, format="csr", dtype="f4", rng=0)
    anndata.AnnData(x := sp.vstack([rows] * 60, "csr")).write_h5ad(tmp_path / "x.h5ad")  # 38 MB
    ran = python(BOUNDED, tmp_path, MALLOC_MMAP_THRESHOLD_="131072")  # so that freed is free
    error, growth = map(float, ran.stdout.split())
    held = wf.NMF(3, init="random", max_iter=2, tol=0, device="cpu", random_state=0).fit(x)
    assert distance(error, held.reconstruction_err_) < 1e-5
    assert growth < 24e6
