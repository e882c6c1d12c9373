import json

import h5py
import numpy as np
import pytest
import scipy.sparse
from anndata import AnnData

import warpfit as wf
from tests.helpers import THOROUGH, dense_model, distance
from tests.large import MATRIX, SEEN, X, thinned, torchrun


@pytest.mark.parametrize(
    ("processes", "kind", "backend"),
    [
        (2, "cpu", "gloo"),
        pytest.param(3, "cpu", "gloo", marks=pytest.mark.skipif(not THOROUGH, reason="THOROUGH=1")),
        pytest.param(1, "cuda", "nccl", marks=pytest.mark.gpu),
        pytest.param(2, "cuda", "gloo", marks=pytest.mark.gpu),
    ],
)
def test_the_checks_of_every_process_pass(processes, kind, backend, tmp_path):
    job = torchrun(processes, "-m", "tests.sharded", kind, backend, tmp_path)
    assert job.returncode == 0, job.stderr[-6000:]
    assert "process 0 passed" in job.stdout


@pytest.mark.parametrize(
    ("processes", "command"),
    [
        (3, "cp x.npy --rank 3 --center 0 --mask seen.npy --checkpoint saved"),
        (2, "cp x.npy --rank 1:3 --n-init 2 --seed 0"),
        (2, "tucker x.h5 --rank 3"),
        (2, "nmf matrix.npy --rank 4 --transpose --usages w.npy"),
        (2, "nmf sparse.h5ad --rank 4 --transpose"),
    ],
)
def test_the_command_under_torchrun(processes, command, warpfit, device, tmp_path):
    np.save("x.npy", X), np.save("seen.npy", SEEN), np.save("matrix.npy", MATRIX)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X, compression="gzip")
    AnnData(thinned(MATRIX).tocsr()).write_h5ad("sparse.h5ad")
    words = [*command.split(), "--max-iter", 12, "--tol", 0, "--device", device, "--json"]
    job = torchrun(processes if device == "cpu" else 1, "-m", "warpfit", *words, "-o", "shared")
    assert job.returncode == 0, job.stderr[-6000:]
    (tmp_path / "saved").unlink(missing_ok=True)
    assert json.loads(job.stdout)["shape"] == json.loads(warpfit(*words, "-o", "one")[1])["shape"]
    found, expected = (
        model.components_ if "nmf" in command else dense_model(model)
        for model in map(wf.load, ["shared", "one"])
    )
    assert distance(found, expected) < 1e-8


@pytest.mark.parametrize(
    ("name", "words"), [("x.npy", "infinity, or a value"), ("x.npz", "at [60, 46]")]
)
def test_bad_data_ends_the_command_in_every_process(name, words, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate([X, np.inf * X[:1]]))
    last = np.where(MATRIX[-1, -1] == MATRIX, np.inf, MATRIX)
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(last))
    model = tmp_path / "model"
    job = torchrun(2, "-m", "warpfit", "cp", tmp_path / name, "-r", 2, "--device=cpu", "-o", model)
    assert job.returncode != 0
    assert words in job.stderr
    assert not model.exists()
