import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import warpfit as wf
from tests.helpers import low_rank, true_error
from tests.nmf import planted
from tests.sparse import assert_is_product, assert_is_selected, random_csr, with_integers

ROOT = Path(__file__).parents[2]
X = low_rank(noise=0.05)


def test_options_reach_the_fit(warpfit, device):
    status, out, err = warpfit(
        *f"cp x.npy --rank 3 -o m --n-init 2 --seed 4 --device {device} --dtype float32".split(),
        *["--init", "random", "--tol", "1e-4", "--ridge", "1e-3", "--max-memory", "1GB"],
    )
    options = {"n_init": 2, "random_state": 4, "init": "random", "tol": 1e-4, "ridge": 1e-3}
    expected = wf.cp(X, 3, device=device, dtype="float32", **options)
    assert (status, err) == (0, "")
    assert f"float32 on {device}" in out
    assert np.array_equal(wf.load("m").factors[0], expected.factors[0])


def test_amino_acids(warpfit, data, device):
    path = data / "tensors/amino_acids.npz"
    assert warpfit("cp", path, "--rank", 3, "--device", device, "-o", "m")[0] == 0
    assert true_error(wf.read(path), wf.load("m")) == pytest.approx(0.025049, abs=1e-6)


@pytest.mark.filterwarnings("default::UserWarning")
def test_warning_is_one_line_and_a_fit_can_go_on(warpfit):
    status, out, err = warpfit("cp", "x.npy", "-r", 3, "-o", "m", "--max-iter", 2, "-q")
    assert (status, out, err.count("\n")) == (0, "", 1)
    assert err.startswith("warpfit: warning: CP did not converge")
    first = wf.load("m")
    assert warpfit("cp", "x.npy", "-r", 3, "-o", "m", "--init", "m")[0] == 0
    assert wf.load("m").history[0] < first.rel_error


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cp absent.npy -r 2 -o m", "absent.npy: No such file"),
        ("cp x.npy -o m", "--rank"),
        ("cp x.npy -r 0 -o m", "--rank"),
        ("cp x.npy -r 2 -o x.npy", "is the input file"),
        ("cp x.npy -r 2 -o m.npz", "m.safetensors"),
        ("cp x.npy -r 2 -o no/m", "does not exist"),
        ("cp x.npy -r 2 -o m --dtype half", "dtype must be"),
        ("cp x.npy -r 2 -o m --device gpu", "device must be"),
        ("cp x.npy -r 2 -o m --init nndsvd", "--init must be"),
        ("cp x.npy -r 2 -o m --max-memory 1kB", "needs at least"),
        ("spgemm x.npy -o c.npz", "x.npy must be a matrix"),
        ("spgemm x.npy -o c.txt", "must end in .npz"),
        ("spgemm x.npy absent.mtx -o x.npy", "is the input file"),
        ("spgemm absent.mtx -o c.npz", "absent.mtx: No such file"),
        ("tucker x.npy -o m", "either --rank or --rel-error"),
        ("tucker x.npy -r 2x2x2 -o m", "--rank must be like"),
        ("tucker x.npy -r 2,2,13 -o m", "rank of mode 2"),
        ("cp x.npy -r 2 -o m --mask x.npy", "mask must hold only"),
        ("fit", "No such command"),
    ],
)
def test_error_is_one_line_and_writes_nothing(arguments, words, warpfit):
    status, out, err = warpfit(*arguments.split())
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert words in err
    assert os.listdir() == ["x.npy"]
    assert np.array_equal(np.load("x.npy"), X)


@pytest.mark.parametrize("output", ["c.npz", "c.mtx", "C.MTX.GZ"])
def test_spgemm(output, warpfit):
    a, b = random_csr((20, 30), 90, dtype=np.complex128), random_csr((30, 30), 90)
    sp.save_npz("a.npz", a.tocsc())
    np.save("b.npy", b.toarray().astype(">f8"))
    status, out, err = warpfit("spgemm", "a.npz", "b.npy", "-o", output)
    assert (status, err) == (0, "")
    assert "20 x 30" in out
    assert_is_product(wf.read(output), a, b)
    assert warpfit("spgemm", "b.npy", "-o", output, "-q") == (0, "", "")
    assert_is_product(wf.read(output), b, b)
    assert "a has 30 columns, but b has 20 rows" in warpfit("spgemm", "a.npz", "-o", output)[2]
    assert_is_product(wf.read(output), b, b)


@pytest.mark.parametrize("output", ["c.npz", "c.mtx"])
@pytest.mark.filterwarnings("default")
def test_spgemm_keeps_what_is_asked_for(output, warpfit):
    a, mask = (
        with_integers(random_csr((30, 30), 300), 0, np.int64, 2**28),
        random_csr((30, 30), 400),
    )
    sp.save_npz("a.npz", a)
    sp.save_npz("mask.npz", mask)
    options = ["--mask", "mask.npz", "--top-k", "3", "--threshold", "0", "--dtype", "int64"]
    assert warpfit("spgemm", "a.npz", "-o", output, *options)[::2] == (0, "")
    assert_is_selected(sp.csr_array(wf.read(output)), a, a, mask, 3, 0)
    assert warpfit("spgemm", "a.npz", "-o", output, "--dtype", "bool")[::2] == (0, "")
    assert (wf.read(output) != (a != 0) @ (a != 0)).nnz == 0
    status, _, errors = warpfit("spgemm", "a.npz", "-o", output)
    assert (status, errors.count("\n"), "lost digits" in errors) == (0, 1, True)
    assert "is the input file" in warpfit("spgemm", "a.npz", "--mask", output, "-o", output)[2]
    sp.save_npz("a.npz", 2**10 * a)
    status, _, errors = warpfit("spgemm", "a.npz", "-o", output, "--dtype", "int64")
    assert (status, errors.count("\n"), "int64 ends at" in errors) == (1, 1, True)


@pytest.mark.parametrize("shape", [(0, 0), (3, 3)])
def test_spgemm_of_nothing(shape, warpfit):
    sp.save_npz("a.npz", sp.csr_array(shape))
    assert warpfit("spgemm", "a.npz", "-o", "c.mtx")[0] == 0
    assert (wf.read("c.mtx").shape, wf.read("c.mtx").nnz) == (shape, 0)


def test_tucker(warpfit):
    status, out, _ = warpfit("tucker", "x.npy", "-r", "3,none,2", "-o", "m")
    assert (status, wf.load("m").rank) == (0, (3, 11, 2))
    assert "Tucker of rank (3, 11, 2) of a 10 x 11 x 12 tensor" in out
    assert warpfit("tucker", "x.npy", "--rel-error", 0.1, "-o", "m")[0] == 0
    assert wf.load("m").rel_error <= 0.1


@pytest.mark.parametrize("command", ["cp", "tucker"])
def test_mask_and_nonnegative(command, warpfit):
    np.save("mask.npy", mask := np.random.default_rng(0).random(X.shape) < 0.8)
    options = ["-r", 2, "-o", "m", "--tol", 1e-3, "--nonnegative", "--mask", "mask.npy"]
    assert warpfit(command, "x.npy", *options)[0] == 0
    expected = getattr(wf, command)(X, 2, tol=1e-3, nonnegative=True, mask=mask)
    assert wf.load("m").rel_error == pytest.approx(expected.rel_error)


def test_cp_of_stored_entries(warpfit):
    Path("x.tns").write_text("1 1 1 1\n1 2 1 2\n2 1 1 3\n")
    assert warpfit("cp", "x.tns", "-r", 1, "-o", "m", "--mask", "stored")[0] == 0
    assert wf.load("m").to_dense()[1, 1, 0] == pytest.approx(6)


def test_info_names_the_versions_and_paths(warpfit):
    status, out, _ = warpfit("info")
    assert status == 0
    assert all(word in out for word in ("device:", wf.__version__, "torch", "mttkrp"))


@pytest.mark.gpu
def test_gpu_is_used_by_default(warpfit):
    assert "CUDA kernel" in warpfit("info")[1]
    assert "relative error 0.09" in warpfit("demo")[1]


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "warpfit", "cp", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--n-init" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "sklearn", "matplotlib"}


def test_nmf_of_a_gene_file(warpfit, device):
    x = planted(noise=0.05)
    np.savez("genes.npz", x=x.T, labels=np.arange(60))
    command = f"nmf genes.npz -r 4 --transpose -o m --seed 1 --device {device}".split()
    status, out, err = warpfit(*command, "--beta-loss", "1", "--usages", "w.npy", "--n-init", 2)
    assert (status, err) == (0, "")
    assert "60 samples x 40 features" in out
    options = {"solver": "mu", "beta_loss": 1, "n_init": 2, "random_state": 1, "max_iter": 1000}
    expected = wf.NMF(4, device=device, **options).fit_transform(x)
    np.testing.assert_allclose(np.load("w.npy"), expected, atol=1e-7)
    np.testing.assert_allclose(wf.load("m").transform(x), expected, atol=1e-7)
    assert wf.load("m").verbose == 0

    status, out, err = warpfit(*command, "--consensus", "--n-init", 5)
    assert (status, err, "stability" in out) == (0, "", True)
    assert wf.load("m").labels.shape == (60,)
    assert warpfit(*command, "--quiet") == (0, "", "")
    assert wf.load("m").verbose == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.npy", "must hold a matrix"),
        ("signed.npy", "has -1 at [0, 1]"),
        ("signed.npy --transpose", "has -1 at [1, 0]"),
        ("signed.npy --consensus --alpha-w 1", "--consensus takes no --alpha-w"),
        ("signed.npy --usages w.csv", "Use w.npy"),
        ("signed.npy --usages signed.npy", "is the input file"),
        ("signed.npy --beta-loss kl", "'kullback-leibler'"),
        ("signed.npy --init custom", "--init must be"),
    ],
)
def test_nmf_errors(arguments, message, warpfit):
    np.save("signed.npy", [[1, -1], [1, 1]])
    status, _, err = warpfit("nmf", *arguments.split(), "-r", 1, "-o", "m")
    assert (status, err.count("\n"), Path("m").exists()) == (1, 1, False)
    assert message in err
