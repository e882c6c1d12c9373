import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import LAYOUTS, dense_model, distance, low_rank
from tests.large import FITS, MATRIX, SEEN, X, cp, difference, fitted, nmf, sketching_always
from warpfit.data.inputs.arrays import shared
from warpfit.data.inputs.disk import DiskArray, left_on_disk
from warpfit.data.operands import stream
from warpfit.data.operands.make import dense as dense_source
from warpfit.io.arrays import read_labelled
from warpfit.io.paths import ReadOptions
from warpfit.ops.mttkrp import config
from warpfit.runtime.cuda import pinning

LARGE = low_rank((160, 60, 50), noise=0.05)  # 3.8 MB


@pytest.fixture
def loads(monkeypatch):
    """The cells of each slab that is loaded."""
    counts, load = [], stream.Stream._load

    def counted(*arguments):
        slab = load(*arguments)
        counts.append(slab.x.numel())
        return slab

    monkeypatch.setattr(stream.Stream, "_load", counted)
    return counts


@pytest.fixture
def force(monkeypatch, loads):
    """Stream even tiny data, in slabs of about 8 kB, with `spare` bytes for more."""

    def force(axis=0, spare=0):
        create = stream.Stream.__init__

        def created(self, *arguments):
            create(self, *arguments)
            self._spare = spare

        monkeypatch.setattr(dense_source.DenseBuilder, "_fits_on_device", lambda _: False)
        monkeypatch.setattr(stream, "_LARGEST_SLAB", 8000)
        monkeypatch.setattr(stream, "axis_to_cut", lambda array, _: axis % array.ndim)
        monkeypatch.setattr(stream.Stream, "__init__", created)
        return loads

    return force


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize(("axis", "spare"), [(0, 10**8), (1, 10**8), (-1, 10**8), (0, 0)])
def test_a_streamed_fit_is_the_held_one(name, axis, spare, force, device):
    more = {"device": device}
    if not spare:  # then there is no room for restarts side by side, or for ST-HOSVD
        more |= {"n_init": 1} if "restarts" in name else {}
    expected, loads = fitted(name, **more), force(axis, spare)
    found = fitted(name, **more)
    assert len(loads) > 2
    if name.startswith("tucker") and not spare:
        assert found[1][-1] < 1.02 * expected[1][-1]
    else:
        assert difference(found, expected) < 1e-7


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint16])
def test_any_layout_and_type_is_streamed_and_left_unchanged(layout, dtype, force, device):
    x = (1000 * X).clip(0).astype(dtype)
    options = {"device": device, "dtype": "float32", "scale": 1, "max_iter": 4}
    expected, _ = cp(x, **options), force(spare=10**5)
    assert difference(cp(given := layout(x), **options), expected) < 1e-3
    assert np.array_equal(given, x)


def test_a_tensor_on_the_device_is_worked_on_in_slabs(force, device):
    x = torch.from_numpy(X).to(device)
    expected, _ = cp(x, center=1), force(axis=1)
    assert difference(cp(x, center=1), expected) < 1e-9


@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (4, 60, 7), "compression": "lzf"}, None], ids=str
)
def test_files_over_the_budget_are_streamed_with_no_flag(storage, loads, tmp_path, device):
    np.save(tmp_path / "x.npy", LARGE)
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", data=LARGE, **storage or {})
        file.create_dataset("mask", data=LARGE > 0.1, **storage or {})
    options = {"max_iter": 2, "device": device}
    with h5py.File(tmp_path / "x.h5") as file:
        x = np.load(tmp_path / "x.npy", mmap_mode="r") if storage is None else file["x"]
        assert difference(cp(x, **options), cp(LARGE, **options)) < 1e-9
        assert not loads
        found = cp(x, mask=file["mask"], max_memory="2MB", **options)
    assert difference(found, cp(LARGE, mask=LARGE > 0.1, **options)) < 1e-9
    assert max(loads) < LARGE.size / 16


def test_a_data_set_is_mapped_only_if_its_bytes_are_its_values(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["plain"], file["swapped"], file["text"] = X, X.astype(">f4"), [["a"], ["b"]]
        file.create_dataset("unwritten", (3, 4), "f4", fillvalue=7)
        assert isinstance(left_on_disk(file["plain"]), DiskArray)
    with h5py.File(tmp_path / "x.h5") as file:
        plain = file["plain"]
        assert isinstance(left_on_disk(plain), np.memmap)
        for name in ("plain", "swapped", "unwritten"):
            assert np.array_equal(left_on_disk(file[name]), file[name][()])
        with pytest.raises(TypeError, match="must be an array of numbers"):
            wf.cp(file["text"], 1)
    with pytest.raises(ValueError, match="file is closed"):
        wf.cp(plain, 1)


def test_links_lead_to_the_same_data_when_it_is_left_on_the_disk(tmp_path):
    with h5py.File(tmp_path / "target.h5", "w") as file:
        file["raw"], file["x"] = X, 7 * X
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["far"], file["x"] = h5py.ExternalLink("target.h5", "raw"), h5py.SoftLink("/far")
    assert np.array_equal(read_labelled([tmp_path / "links.h5"], ReadOptions("x"), lazy=True)[0], X)


def test_slabs_follow_the_chunks_or_a_warning_says_why_not(loads, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        series = file.create_dataset("series", data=LARGE, chunks=(160, 5, 10))
        assert difference(cp(series, max_memory="2MB", max_iter=2), cp(LARGE, max_iter=2)) < 1e-9
        assert {*loads} == {160 * 5 * 50}
        with pytest.warns(UserWarning, match="each chunk of /one is read 13 times"):
            cp(file.create_dataset("one", data=LARGE, chunks=LARGE.shape), max_memory="2MB")


def test_a_damaged_chunk_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=X, chunks=(4, 19, 17), compression="gzip")
        dataset.id.write_direct_chunk((8, 0, 0), b"not gzip")
        with pytest.raises(ValueError, match=r"cannot read .*x\.h5: it is damaged"):
            wf.cp(dataset, 2)


def passes_a_sweep(loads, fit, x, **options):
    def passes(sweeps):
        loads.clear()
        fit(x, max_iter=sweeps, init="random", **options)
        return sum(loads) / x.size

    return (passes(18) - passes(6)) / 12


def test_restarts_share_each_pass(force, device):
    loads, x = force(spare=10**8), low_rank((40, 18, 18))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream.Stream, "_give_way", lambda _: None)  # so that no slab is kept
        patch.setattr(config, "_HOST_COPY", config._BUS)
        for n_init in (1, 4):
            assert passes_a_sweep(loads, cp, x, rank=2, n_init=n_init, device=device) == 1.5


def test_restarts_share_the_passes_that_measure_them(force, device):
    loads, counts = force(spare=10**8), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream.Stream, "_give_way", lambda _: None)
        for n_init in (2, 5):
            loads.clear()
            cp(MATRIX, n_init=n_init, init="random", callback=lambda *_: None, device=device)
            counts.append(sum(loads))
    assert counts[0] == counts[1]


def test_more_memory_keeps_more_slabs(loads, device):
    x = LARGE.astype(">f8")  # which even a CPU must copy
    passes = [
        passes_a_sweep(loads, cp, x, device=device, max_memory=share * x.nbytes)
        for share in (0.4, 0.9, 2)
    ]
    assert 3 > passes[0] > 1.5 * passes[1] > passes[2] == 0


def test_data_that_fits_only_without_the_workspace_is_streamed(loads, device):
    x = LARGE.astype(">f8")
    found = cp(x, max_memory=x.nbytes + 1000, max_iter=2, device=device)
    assert loads
    assert difference(found, cp(x, max_iter=2, device=device)) < 1e-9


def test_bad_values_are_found_in_any_slab(force, device):
    force(axis=1)
    x = np.asfortranarray(MATRIX)
    x[50, 40] = -2
    with pytest.raises(ValueError, match=r"X has -2 at \[50, 40\]"):
        nmf(x, device=device)
    x[58, 3] = np.inf
    with pytest.raises(ValueError, match=r"infinity.* at \[58, 3\]"):
        cp(x, device=device)


def test_transforms_and_a_consensus_stream_too(force, device):
    models = wf.cp(X, 3, tol=1e-3), wf.tucker(X, 3), wf.NMF(4, tol=1e-2).fit(MATRIX)

    def results():
        return [
            models[0].transform(X, 1, mask=SEEN, device=device),
            models[1].transform(X, 0, mask=SEEN, device=device),
            models[2].set_params(device=device).transform(MATRIX),
            wf.consensus_nmf(MATRIX, 4, n_init=3, tol=1e-2, random_state=0, device=device).usages,
        ]

    expected, _ = results(), force(spare=10**8)
    assert difference(results(), expected) < 1e-6


def test_the_slabs_lie_along_an_axis_that_is_long_and_quick_to_read():
    def axis(*shape):
        return stream.axis_to_cut(np.broadcast_to(0, shape), 1 << 26)

    assert axis(1600, 1600, 1600) == axis(10**7, 400) == axis(500, 500, 16_000) == 0
    assert axis(3, 40_000, 40_000) == axis(100, 6000, 7000) == axis(4, 10**9) == 1


@pytest.mark.parametrize("command", ["cp -r 3", "tucker -r 3", "nmf -r 3 --transpose"])
@pytest.mark.parametrize("name", ["large.npy", "large.h5"])
@pytest.mark.usefixtures("_no_rough_copy")
def test_the_command_streams_a_file(command, name, warpfit, loads, device):
    x = abs(LARGE.reshape(800, -1) if "nmf" in command else LARGE)
    np.save("large.npy", x)
    with h5py.File("large.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=True)
    words = [*command.split(), name, "--max-iter", 10, "--tol", 0, "--device", device]
    assert warpfit(*words, "-o", "held")[0] == 0
    assert not loads
    assert warpfit(*words, "-o", "streamed", "--max-memory", "3MB")[0] == 0
    found, expected = (
        getattr(model, "components_", None) if "nmf" in command else dense_model(model)
        for model in map(wf.load, ["streamed", "held"])
    )
    assert loads
    assert distance(found, expected) < 1e-6


def test_a_data_set_is_never_read_whole(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", data=abs(LARGE.reshape(800, -1)), chunks=(8, 600))
        nmf(x, max_iter=1, device="cpu")  # which imports and compiles
        tracemalloc.start()
        nmf(x, max_iter=4, device="cpu", max_memory="2MB")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["f4", "f8", "u2", "map", "pinned"])
@pytest.mark.parametrize("shape", [(320, 256, 256), (2, 4096, 4096)])
def test_large_arrays_are_read_in_place_and_released(kind, shape, tmp_path):
    x = np.random.default_rng(0).integers(1000, size=shape).astype(kind if len(kind) == 2 else "f4")
    if kind == "map":
        np.save(tmp_path / "x.npy", x)
        x = np.load(tmp_path / "x.npy", mmap_mode="r")
    elif kind == "pinned":
        x = torch.from_numpy(x).pin_memory().numpy()
    seen, options = [], {"max_iter": 2, "tol": 0, "random_state": 0, "dtype": "float32"}
    expected = wf.cp(x, 2, **options)
    options["callback"] = lambda *_: seen.append(shared(x).is_pinned())
    found = wf.cp(x, 2, max_memory=2 * x.size, **options)
    assert found.rel_error == pytest.approx(expected.rel_error, rel=1e-6)
    assert distance(found.weights, expected.weights) < 1e-2
    assert seen == [True]
    assert shared(x).is_pinned() == (kind == "pinned")


@pytest.mark.gpu
def test_an_array_that_cannot_be_pinned_is_staged():
    x = np.random.default_rng(0).random((320, 256, 256), np.float32)
    options, owner = {"max_iter": 2, "tol": 0, "random_state": 0}, torch.empty(0)
    expected = wf.cp(x, 2, **options).rel_error
    assert pinning.pinned(shared(x[100:200]), torch.device("cuda"), owner)
    for first in (0, 150):
        found = wf.cp(x[first:], 2, max_memory="30MB", **options).rel_error
        assert found == pytest.approx(expected, rel=1e-5 if first == 0 else 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("method", ["cp", "restarts", "sketch", "ranks", "tucker", "nmf", "kl"])
def test_the_device_peak_stays_inside_the_budget(method, gaps, dtype):
    rng = np.random.default_rng(0)
    x = (rng.random((400 * 400, 8), dtype) @ rng.random((8, 400), dtype)).reshape(400, 400, 400)
    if gaps:
        x[::7, ::3, ::5] = np.nan
    budget, matrix = x.nbytes // 2, x.reshape(8000, 8000)
    few = {"max_iter": 4, "tol": 0, "random_state": 0}

    def sketched(fit, rank, **options):
        with sketching_always(), warnings.catch_warnings(action="ignore"):
            return fit(x, rank, n_init=2, max_iter=24, random_state=0, **options)

    fit = {
        "cp": lambda **o: wf.cp(x, 8, scale=2, **few, **o).rel_error,
        "restarts": lambda **o: wf.cp(x, 4, n_init=8, **few, **o).rel_error,
        "sketch": lambda **o: sketched(wf.cp, 8, **o).rel_error + 1,
        "ranks": lambda **o: sketched(wf.select_rank, [2, 4], **o).table["train_error"][4],
        "tucker": lambda **o: wf.tucker(x, 8, **few, **o).rel_error,
        "nmf": lambda **o: wf.NMF(8, **few, **o).fit(matrix).reconstruction_err_,
        "kl": lambda **o: (
            wf.NMF(8, solver="mu", beta_loss=1, **few, **o).fit(matrix).reconstruction_err_
        ),
    }[method]
    expected = fit()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert fit(max_memory=budget) == pytest.approx(expected, rel=1e-3)
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / budget <= 1
