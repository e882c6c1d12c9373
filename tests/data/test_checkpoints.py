import signal
import subprocess
import sys
import time
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse

import warpfit as wf
from tests.large import FITS, MATRIX, SEEN, START, X, cp, difference, fitted, nmf, thinned, tucker
from warpfit.data.storage import checkpoint, container


class Killed(BaseException):
    pass


@pytest.fixture
def kill_at(monkeypatch):
    """Every check saves, and the fit dies once it has saved so often. Returns the saves' count."""
    write = container.write

    def kill_at(last):
        saves = []

        def written(*arguments):
            write(*arguments)
            saves.append(1)
            if len(saves) == last:
                raise Killed

        monkeypatch.setattr(container, "write", written)
        return saves

    monkeypatch.setattr(checkpoint, "_AT_RISK", 0)
    monkeypatch.setattr(checkpoint, "_MOST_COST", float("inf"))
    return kill_at


def after_deaths(fit, kill_at):
    """Killed at every save, a fit ends only if each life goes on from the last."""
    for lives in range(1, 200):
        kill_at(1)
        try:
            return fit(), lives
        except Killed:
            pass
    raise AssertionError("the fit makes no progress")


@pytest.mark.parametrize("name", FITS)
def test_a_fit_killed_again_and_again_ends_the_same(name, kill_at, tmp_path, device):
    expected = fitted(name, device=device)
    found, lives = after_deaths(
        lambda: fitted(name, checkpoint=tmp_path / "saved", device=device), kill_at
    )
    assert lives > 1
    assert difference(found, expected) <= (0 if name.startswith("cp") else 1e-9)


def test_restarts_resume_in_any_wave(kill_at, tmp_path, device):
    def fit(**more):
        options = {"tol": 1e-3, "random_state": 0, "max_memory": "150kB", "device": device} | more
        model = wf.cp(X.astype("f4"), 3, n_init=9, **options)
        path = more and {"checkpoint": tmp_path / "nmf"}
        other = nmf(MATRIX, n_init=9, shuffle=True, max_iter=500, **options | path)
        return [model.to_dense(), model.recurrence, model.history, *other]

    found, _ = after_deaths(lambda: fit(checkpoint=tmp_path / "cp"), kill_at)
    assert difference(found, fit()) < 1e-9


def test_shuffled_restarts_resume_with_other_memory(kill_at, tmp_path, device):
    def fit(seed, **more):
        return nmf(MATRIX, n_init=9, shuffle=True, random_state=seed, device=device, **more)

    for seed in range(3):
        saving = {"checkpoint": tmp_path / str(seed)}
        kill_at(2)
        with pytest.raises(Killed):
            fit(seed, max_memory="150kB", **saving)
        assert difference(fit(seed, **saving), fit(seed)) < 1e-7


def test_normalised_data_resumes_whatever_the_last_bit_of_its_norm(tmp_path):
    x = np.random.default_rng(0).random((40, 16))
    x /= np.linalg.norm(x, axis=1, keepdims=True)  # so its root mean square is a power of two
    expected = nmf(x * (1 + 1e-14), checkpoint=tmp_path / "saved")
    assert difference(nmf(x * (1 - 1e-14), checkpoint=tmp_path / "saved"), expected) < 1e-9


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("fit", [cp, tucker, nmf])
def test_a_generator_is_known_by_its_state(fit, generator, tmp_path):
    options = {"init": "random", "checkpoint": tmp_path / "saved"}
    x = MATRIX if fit is nmf else X
    first, again = (fit(x, random_state=generator(0), **options) for _ in range(2))
    assert difference(again, first) < 1e-9
    with pytest.raises(ValueError, match="its random_state"):
        fit(x, random_state=generator(1), **options)


def test_sparse_data_and_a_stop_by_the_callback(tmp_path, device):
    x, options = scipy.sparse.coo_array(X * SEEN), {"device": device, "max_iter": 30}
    for fit in (cp, tucker):
        path, seen = tmp_path / fit.__name__, []
        fit(x, checkpoint=path, callback=lambda sweeps, _: sweeps == 12, **options)
        found = fit(x, checkpoint=path, callback=lambda n, _, s=seen: s.append(n), **options)
        assert seen[0] > 12
        assert difference(found, fit(x, **options)) < 1e-6


def test_a_process_that_is_killed_resumes(warpfit, tmp_path):
    command = "cp x.npy -r 5 --tol 0 --max-iter 6000 --seed 0 --device cpu --ridge 1e-3"
    words = command.split()
    saving = [*words, "--checkpoint", "saved", "-o", "resumed"]
    with subprocess.Popen([sys.executable, "-m", "warpfit", *saving]) as process:
        while process.poll() is None and not (tmp_path / "saved").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed, whole = warpfit(*saving), warpfit(*words, "-o", "whole")
    assert resumed[0] == whole[0] == 0
    assert "resumed from saved" in resumed[1]
    assert "resumed from" not in whole[1]
    assert np.array_equal(wf.load("resumed").to_dense(), wf.load("whole").to_dense())


def one_cell_changed(x):
    x = x.copy()
    x[3, 4, 5] *= 1 + 1e-4
    return x


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": one_cell_changed(X)}, "is of other data"),
        ({"x": X[::-1]}, "is of other data"),
        ({"x": -X}, "is of other data"),
        ({"x": X * 2.0**600}, "is of other data"),
        ({"mask": SEEN}, "is of other data"),
        ({"x": X[1:]}, r"its shape is \[23, 19, 17\], not \[22, 19, 17\]"),
        ({"rank": 2}, "its rank is .*3.*, not .*2"),
        ({"tol": 1e-3}, "its tol"),
        ({"max_iter": 9}, "its max_iter"),
        ({"random_state": 1}, "its random_state"),
        ({"init": START}, "its init is svd"),
        ({"dtype": "float32"}, "its dtype is float64, not float32"),
        ({"center": 0}, "its center"),
        ({"nonnegative": True}, "its nonnegative"),
    ],
)
@pytest.mark.parametrize("fit", [cp, tucker])
def test_a_checkpoint_of_another_fit_is_refused_and_kept(fit, change, words, tmp_path):
    given = {"x": X, "rank": 3, "checkpoint": tmp_path / "saved"}
    fit(**given)
    content = (tmp_path / "saved").read_bytes()
    with pytest.raises(ValueError, match=words):
        fit(**given | change)
    assert (tmp_path / "saved").read_bytes() == content


@pytest.mark.parametrize("options", [{"center": 1}, {"center": 0, "scale": 2}])
@pytest.mark.parametrize("fit", [cp, tucker])
def test_centred_sparse_data_is_the_same_data_however_it_is_held(fit, options, tmp_path):
    x, options = thinned(X), options | {"dtype": "float32", "checkpoint": tmp_path / "saved"}
    held_dense = fit(x, **options)
    with patch("warpfit.data.operands.make.sparse._DENSE_COPIES", np.inf):
        assert difference(fit(x, **options), held_dense) < 1e-4
        changed = x.copy()
        changed.data[7] *= 1.01
        for other in (changed, scipy.sparse.coo_array(x.toarray()[::-1]), -x):
            with pytest.raises(ValueError, match="is of other data"):
                fit(other, **options)


def test_other_files_are_never_taken_for_checkpoints(tmp_path):
    wf.save(wf.cp(X, 1, checkpoint=(saved := tmp_path / "saved")), tmp_path / "model")
    (tmp_path / "cut").write_bytes(saved.read_bytes()[:-9])
    for name in ("model", "cut"):
        with pytest.raises(ValueError, match="is not a checkpoint, or is damaged"):
            wf.cp(X, 1, checkpoint=tmp_path / name)
    with pytest.raises(ValueError, match="its method is CP, not NMF"):
        nmf(MATRIX, checkpoint=saved)
    with pytest.raises(ValueError, match="is a checkpoint, not a model"):
        wf.load(saved)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        wf.cp(X, 1, checkpoint=tmp_path / "absent" / "saved")
    with pytest.raises(TypeError, match="checkpoint must be a path"):
        wf.cp(X, 1, checkpoint=True)


def test_a_model_with_a_checkpoint_can_be_saved(tmp_path):
    model = wf.NMF(2, tol=0.1, max_memory="1GB", checkpoint=tmp_path / "saved").fit(MATRIX)
    wf.save(model, tmp_path / "model")
    assert np.allclose(wf.load(tmp_path / "model").transform(MATRIX), model.transform(MATRIX))


def test_saves_grow_rarer_down_to_one_a_minute(monkeypatch, tmp_path):
    seconds, times = count(), []
    monkeypatch.setattr(checkpoint, "monotonic", lambda: now)
    monkeypatch.setattr(container, "write", lambda *_: times.append(now))
    now = 0
    saving = checkpoint.Checkpoint(tmp_path / "saved", {}, checkpoint.Group())
    while (now := next(seconds)) < 3600:
        saving.offer(dict)
    assert (times[0], np.diff(times).max()) == (0, 60)
    assert len(times) < 110


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("cp x.npy -r 2 -o m --checkpoint m", "same name"),
        ("cp x.npy -r 2 -o m --checkpoint x.npy", "is the input file"),
        ("cp x.npy -r 1:3 -o m --checkpoint c", "for one rank"),
        ("nmf x.npy -r 2 -o m --checkpoint c --consensus", "takes no --checkpoint"),
    ],
)
def test_the_command_refuses_a_checkpoint_that_it_cannot_keep(command, words, warpfit):
    status, _, err = warpfit(*command.split())
    assert (status, words in err) == (1, True)
