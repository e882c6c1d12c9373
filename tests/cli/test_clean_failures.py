"""What cannot work fails before the fit, in one line, and changes nothing."""

import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import low_rank
from warpfit.data.operands.make.dense import DenseBuilder
from warpfit.data.storage import container, files
from warpfit.runtime import host
from warpfit.runtime.memory import working_on

X = low_rank(noise=0.05)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-o m --solver newton", "solver must be"),
        ("-o m --tol -1", "tol must be"),
        ("-o m --l1-ratio 2", "l1_ratio must be"),
        ("-o m --alpha-h -1", "alpha_H must be"),
        ("-o m --solver cd --beta-loss 1", "cannot take"),
        ("-o m --consensus --n-init 1", "at least 2"),
        ("-o m --n-init 1000000000", "at most 1,000,000"),
        ("-o m --checkpoint notes.txt", "not a checkpoint"),
        ("-o m --encoding latin-99", "encoding must be"),
        ("-o m --consensus --n-init 1000000", "this job needs"),
        ("-o m --init nndsvd -r 20:21", "gives at most 11 components"),
        ("-o link", "the folder"),
        ("-o loop", "leads back"),
        ("-o locked", "read-only"),
        ("-o notes.txt", "which is no model"),
        ("-o other.csv", "not a table"),
        ("-o m --usages no/w.npy", "does not exist"),
        ("--export out", "factor-0-sample.csv: it is a folder"),
    ],
)
def test_options_and_outputs_are_checked_before_any_fit(arguments, words, warpfit, monkeypatch):
    np.save("m.npy", abs(X[0]))
    Path("notes.txt").write_text("mine"), Path("locked").touch(0o444)
    Path("link").symlink_to("no/m"), Path("loop").symlink_to("loop")
    Path("out/factor-0-sample.csv").mkdir(parents=True)
    before = sorted(os.listdir())
    monkeypatch.setattr(DenseBuilder, "operand", lambda *_, **__: pytest.fail("a fit began"))
    status, out, err = warpfit("nmf", "m.npy", "-r", "2:3", *arguments.split())
    assert (status, out, err.count("\n"), sorted(os.listdir())) == (1, "", 1, before)
    assert words in err
    assert Path("notes.txt").read_text() == "mine"


def test_a_loss_that_the_data_does_not_suit_is_refused_before_the_search(warpfit, monkeypatch):
    np.save("m.npy", np.eye(5))
    monkeypatch.setattr(wf, "select_rank", lambda *_, **__: pytest.fail("the search began"))
    command = "nmf m.npy -r 2:3 --beta-loss 0 -o m"
    assert "contains zeros" in warpfit(*command.split())[2]


@pytest.mark.parametrize(
    "call",
    [
        lambda count: wf.cp(X, 1, n_init=count),
        lambda count: wf.select_rank(X, [1], n_init=count),
        lambda count: wf.NMF(1, n_init=count).fit(abs(X[0])),
        lambda count: wf.consensus_nmf(abs(X[0]), 1, n_init=count),
        lambda count: wf.KMeans(2, n_init=count).fit(X[0]),
    ],
)
def test_endless_starts_are_refused(call):
    with pytest.raises(ValueError, match="n_init must be at most 1,000,000"):
        call(10**9)


def stopped(fit, path):
    return fit(X, 2, max_iter=30, tol=0, checkpoint=path, callback=lambda *_: True)


@pytest.mark.parametrize("fit", [wf.cp, wf.tucker])
def test_any_damage_to_a_checkpoint_is_found(fit, tmp_path):
    stopped(fit, path := tmp_path / "saved")
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    first = whole.index(b'{\\"state')
    for place in [*rng.integers(first, whole.index(b"checksum"), 30), len(whole) - 9]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|another release"):
            stopped(fit, path)


@pytest.mark.parametrize("name", [b"tensor", b"traces", b"begun", b"gains", b"layout"])
def test_damage_to_a_checkpoint_with_no_checksum_is_named(name, tmp_path):
    stopped(wf.cp, path := tmp_path / "saved")
    kind, arrays, details = container.read(path)
    del details["checksum"]
    container.write(path, kind, arrays, details)
    path.write_bytes(path.read_bytes().replace(name, name.upper(), 1))
    with pytest.raises(ValueError, match="is damaged"):
        stopped(wf.cp, path)


def test_a_read_only_checkpoint_resumes_but_a_read_only_model_stays(tmp_path):
    first = stopped(wf.cp, path := tmp_path / "saved")
    path.chmod(0o444)
    assert wf.cp(X, 2, max_iter=30, tol=0, checkpoint=path).n_iter == 30
    with pytest.raises(PermissionError, match="read-only"):
        wf.save(first, path)


def test_a_full_disk_is_named_before_the_fit(warpfit):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model = wf.cp(X, 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        for write in (files.try_destination, lambda path: wf.save(model, path)):
            with pytest.raises(OSError, match="'model'"):
                write(Path("model"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["x.npy"]


def test_too_many_labels_are_refused_before_the_fit(warpfit, monkeypatch):
    Path("t.csv").write_text("g,a,b\n" + "".join(f"gene{i},{i},1\n" for i in range(99)))
    model = wf.cp(wf.read("t.csv"), 1)
    monkeypatch.setattr(container, "_LARGEST_DETAILS", 1000)
    with pytest.raises(ValueError, match=r"its labels take 1\.\d KB"):
        wf.save(model, "m")
    monkeypatch.setattr(DenseBuilder, "operand", lambda *_, **__: pytest.fail("a fit began"))
    assert "its labels take" in warpfit("cp", "t.csv", "-r", 1, "-o", "m")[2]


@on_linux
def test_the_next_save_tidies_up_after_a_killed_one_but_not_a_running_one(tmp_path):
    code = """
import os, pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](pathlib.Path("m")) as file:
    file.write(b"half"), file.flush(), os.kill(os.getpid(), 9)
"""
    killed = subprocess.run([sys.executable, "-c", code, files.__file__], cwd=tmp_path)
    assert (killed.returncode, len(os.listdir(tmp_path))) == (-signal.SIGKILL, 1)
    with files.replacing(tmp_path / "running") as file:
        file.write(b"half"), file.flush()
        wf.save(wf.cp(X, 1), tmp_path / "m")
    assert sorted(os.listdir(tmp_path)) == ["m", "running"]


@on_linux
@pytest.mark.parametrize(
    ("line", "folder", "contents"),
    [
        ("0::/job/step", "job", {"memory.max": 900, "memory.current": 700}),
        ("0::/", "", {"memory.max": 900, "memory.current": 700}),
        (
            "4:memory:/docker/a",
            "memory",
            {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 700},
        ),
    ],
)
def test_a_containers_limit_is_seen(line, folder, contents, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"5:cpu,cpuacct:/\n{line}\n")
    for group in ("job/step", "memory"):
        (tmp_path / group).mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    contents["memory.stat"] = "anon 600\ninactive_file 100\ntotal_inactive_file 100"
    for name, content in contents.items():
        (tmp_path / folder / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    assert host.free_memory() == 300


@on_linux
def test_a_job_beyond_ulimit_gives_one_line(tmp_path):
    np.save(tmp_path / "x.npy", X[:6, :5, :4])
    code = """
import psutil, resource, torch, warpfit.cli
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (2 << 30)] * 2)
warpfit.cli.main()
"""
    command = [sys.executable, "-c", code, "cp", "x.npy", "-r10000", "-om", "--device=cpu"]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (job.returncode, job.stderr.count("\n")) == (1, 1)
    assert "this job needs at least" in job.stderr


def test_an_allocation_that_the_host_refuses_is_a_memory_error():
    with pytest.raises(MemoryError, match="memory is full"), working_on(torch.device("cpu")):
        torch.empty(1 << 55)


@pytest.mark.parametrize("job", ["tns", "csv", "read-only", "consensus"])
def test_threads_leave_the_warning_filters_alone(job, tmp_path):
    (tmp_path / "x.tns").write_text("1 1 1 2\n" * 3000)
    (tmp_path / "x.csv").write_text("g,a,b\n" + "".join(f"g{i},1,{i}\n" for i in range(99)))
    frozen = np.broadcast_to(X, X.shape)
    run = {
        "tns": lambda _: wf.read(tmp_path / "x.tns"),
        "csv": lambda _: wf.read(tmp_path / "x.csv"),
        "read-only": lambda _: wf.ttm(frozen, frozen[0, :2], 2),
        "consensus": lambda _: wf.consensus_nmf(abs(X[0]), 1, n_init=3, device="cpu"),
    }[job]
    run(0)  # libraries add their own as they are imported
    before, interval = warnings.filters[:], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            [*pool.map(run, range(40))]
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before
