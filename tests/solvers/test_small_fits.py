"""Compiled sweeps on a CPU take the steps of the general ones, and graphs those of plain calls."""

import numpy as np
import pytest
import scipy.sparse
import torch

import warpfit as wf
from tests.helpers import low_rank
from tests.large import FITS, MATRIX, SEEN, X, cp, difference, fitted, nmf, tucker, with_gaps
from tests.ops.test_by_rows import mask_of
from warpfit.data.inputs import work
from warpfit.runtime.cuda import graph
from warpfit.solvers.als import compiled as compiled_cp
from warpfit.solvers.nmf import compiled as compiled_nmf
from warpfit.solvers.tucker import compiled as compiled_tucker

pytestmark = pytest.mark.filterwarnings("ignore:the CP model is", "ignore:along mode")
FOUR_WAY = low_rank((6, 9, 5, 8), noise=0.05)
SPARSE = scipy.sparse.coo_array(X * SEEN)
MORE = {
    "cp of fibres": (cp, FOUR_WAY, {"mask": mask_of(FOUR_WAY.shape, (1,))}),
    "cp of slices": (cp, X, {"mask": mask_of(X.shape, (0, 2)), "nonnegative": [1]}),
    "cp of five modes": (cp, with_gaps(low_rank((3, 4, 1, 5, 6), noise=0.05)), {"rank": 2}),
    "cp of uneven slices": (cp, X, {"mask": mask_of(X.shape, "uneven"), "ridge": 1e-3}),
    "cp transposed": (cp, with_gaps(X).transpose(1, 2, 0), {"nonnegative": True, "n_init": 3}),
    "cp of a higher rank": (cp, X, {"rank": 11, "nonnegative": True, "ridge": 1e-3}),
    "cp sparse": (cp, SPARSE, {"nonnegative": [0]}),
    "cp of stored entries": (cp, SPARSE, {"mask": "stored"}),
    "nmf sparse": (nmf, scipy.sparse.csr_array(MATRIX * (MATRIX > 1)), {"n_init": 2}),
    "nmf with NaN and penalties": (nmf, with_gaps(MATRIX).T, {"alpha_W": 1e-3, "l1_ratio": 0.5}),
    "nmf with a missing row": (nmf, np.where(mask_of(MATRIX.shape, (1,)), MATRIX, np.nan), {}),
    "tucker of a matrix": (tucker, with_gaps(X[0]), {"rank": 2, "nonnegative": True}),
    "tucker bounded and whole": (tucker, X, {"rank": (3, None, 2), "nonnegative": True}),
}


def outcome(name, **more):
    if name in FITS:
        return fitted(name, **more)
    fit, x, options = MORE[name]
    return fit(x, **options | more)


@pytest.mark.parametrize("name", FITS | MORE)
def test_compiled_sweeps_follow_the_general_ones(name, monkeypatch):
    found = outcome(name, device="cpu")
    for module in (compiled_cp, compiled_tucker):
        monkeypatch.setattr(module, "applies", lambda *_: False)
    monkeypatch.setattr(compiled_nmf, "steps_for", lambda *_: None)
    assert difference(found, outcome(name, device="cpu")) < 1e-7


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in FITS | MORE if name != "cp of a matrix"])
def test_a_gpu_ends_where_a_cpu_does(name):
    assert difference(outcome(name, device="cuda"), outcome(name, device="cpu")) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        *("cp non-negative", "cp with NaN", "cp transposed", "cp of stored entries"),
        *("tucker non-negative", "tucker with NaN", "tucker with a mask", "nmf with NaN"),
    ],
)
def test_missing_cells_and_bounds_are_fitted_in_a_graph(name, monkeypatch):
    record, graphs = graph.Replay._record, []
    monkeypatch.setattr(graph.Replay, "_record", lambda self: graphs.append(1) or record(self))
    outcome(name, device="cuda")
    assert graphs


@pytest.mark.gpu
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_missing_cells_above_the_kernels_rank_and_in_sparse_data(form):
    x = form(with_gaps(low_rank((70, 68), 4, noise=0.05).clip(0.01)))
    for fit, options in [
        (cp, {"rank": 65, "nonnegative": True, "ridge": 0.1}),
        (cp, {"rank": 65, "ridge": 0.1}),
        (nmf, {"n_components": 65, "init": "random", "max_iter": 8}),
        (nmf, {"solver": "mu"}),
        (nmf, {}),
    ]:
        assert difference(*(fit(x, device=place, **options) for place in ("cuda", "cpu"))) < 1e-4


def test_the_number_of_threads_changes_nothing(monkeypatch):
    monkeypatch.setattr("warpfit.runtime.cpu.threads._WORK_A_THREAD", 1)
    models = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        models.append(wf.cp(with_gaps(X), 3, n_init=5, random_state=0, device="cpu"))
    assert np.array_equal(*(model.to_dense() for model in models))


def test_starts_that_share_passes_until_few_are_left_end_as_in_the_loop(monkeypatch):
    options = {"rank": 3, "n_init": 6, "init": "random", "random_state": 0, "device": "cpu"}
    expected, taken, applies = wf.cp(X, **options), set(), compiled_cp.applies
    monkeypatch.setattr(compiled_cp.torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(work, "_MOST_IN_A_LOOP", 4 * work.sweep_work(X.shape, None, 3))
    monkeypatch.setattr(compiled_cp, "applies", lambda *a: taken.add(applies(*a)) or applies(*a))
    found = wf.cp(X, **options)
    assert taken == {False, True}
    assert found.rel_error == pytest.approx(expected.rel_error, rel=1e-9)
