"""Starts of several ranks side by side, against the same starts fitted one rank at a time."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from tests.helpers import distance
from tests.nmf import planted
from warpfit.analysis.pool import usages_of
from warpfit.data.operands import streamed_sparse
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make.sparse import SparseBuilder
from warpfit.estimators.nmf.options import operand_of, settings_of, source_of
from warpfit.runtime.device import choose_device
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf import ensemble, search
from warpfit.solvers.nmf.ensemble import Ensemble, Start
from warpfit.solvers.nmf.ensemble.descent import Descent
from warpfit.solvers.nmf.ensemble.increments import DescentByIncrements
from warpfit.solvers.nmf.ensemble.slabs import DescentBySlabs, DescentFromHost
from warpfit.solvers.nmf.problem import Problem

pytestmark = pytest.mark.usefixtures("_no_rough_copy")

X = planted(1303, 61, 5, noise=0.3) * (np.random.default_rng(1).random((1303, 61)) < 0.4)
STARTS = [Start(rank, seed) for rank in (1, 3, 6) for seed in range(3)]


def problem_of(x, device, dtype=None, max_memory=None, columns=0, tol=1e-3, max_iter=60):
    source, settings = source_of(x), settings_of("cd", 2, tol, max_iter)
    placement = source.placement(dtype, choose_device(device), "highest", max_memory)
    return Problem(operand_of(source, placement, 1, settings, columns), settings)


def by_kind(kind, problem, monkeypatch, starts=STARTS, wave=7):
    monkeypatch.setattr(ensemble, "_plan", lambda *_: (kind, wave))
    return sorted(Driver().each(Ensemble(problem, starts)), key=lambda found: found.number)


def rank_by_rank(problem, starts=STARTS):
    return sorted(search._by_rank(problem, starts, Driver()), key=lambda found: found.number)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert distance(ours.components, theirs.components) < 1e-7
        assert ours.converged == theirs.converged


@pytest.fixture
def _in_slabs(monkeypatch):
    monkeypatch.setattr(SparseBuilder, "_fits_on_device", lambda _: False)
    monkeypatch.setattr(SparseBuilder, "_slab_size", lambda self: self._count // 4)
    monkeypatch.setattr("warpfit.data.operands.make.tiles._ROOM_TO_HOLD", 1 << 40)


@pytest.mark.parametrize("max_iter", [1, 60])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sp.csr_array])
def test_each_start_takes_its_own_steps(form, max_iter, device, monkeypatch):
    expected = rank_by_rank(problem_of(X, "cpu", max_iter=max_iter))
    problem = problem_of(form(X), device, max_iter=max_iter)
    assert_same(by_kind(Descent, problem, monkeypatch), expected)


@pytest.mark.usefixtures("_in_slabs")
@pytest.mark.parametrize("kind", [DescentBySlabs, DescentFromHost])
@pytest.mark.parametrize("form", ["entries", "tiles", "dense"])
def test_slabs_give_the_same(kind, form, device, monkeypatch):
    x = 1e200 * X if form == "dense" else sp.csr_array(1e200 * X)
    problem = problem_of(x, device, None, 700_000 * (form == "dense") or None, form == "tiles")
    assert len(problem.operand.slab_sizes) > 3
    assert isinstance(next(problem.operand.parts())[1].operand, DenseOperand) == (form != "entries")
    monkeypatch.setattr(problem.operand.budget, "require", lambda *_: None)
    held = problem_of(1e200 * X, "cpu")
    assert_same(found := by_kind(kind, problem, monkeypatch), rank_by_rank(held))
    (usages, error), (expected, least) = (
        usages_of(p.operand, p.settings, found[-1].components, False) for p in (problem, held)
    )
    assert distance(usages / 1e200, expected / 1e200) < 1e-6
    assert error == pytest.approx(least)


@pytest.mark.usefixtures("_in_slabs")
@pytest.mark.parametrize("columns", [0, 1])
def test_slabs_of_features(columns, device):
    problem = problem_of(sp.csr_array(X.T), device, columns=columns)
    found = sorted(search.random_fits(problem, STARTS, Driver()), key=lambda each: each.number)
    assert_same(found, rank_by_rank(problem_of(X.T, "cpu")))


@pytest.mark.usefixtures("_in_slabs")
def test_all_starts_and_ranks_share_one_pass_an_iteration(device, monkeypatch):
    problem, loads = problem_of(sp.csr_array(X), device, columns=1, tol=0, max_iter=7), []
    assert problem.mean
    load = streamed_sparse.SparseSlab.load
    monkeypatch.setattr(streamed_sparse.SparseSlab, "load", lambda *a: loads.append(1) or load(*a))
    assert len([*search.random_fits(problem, STARTS, Driver())]) == len(STARTS)
    assert len(loads) == 7 * len(problem.operand.slab_sizes)


@pytest.mark.parametrize(
    ("fill", "columns", "max_memory", "kind"),
    [
        (0.01, 200, None, "SparseOperand"),
        (0.3, 0, None, "SparseOperand"),
        (0.3, 200, None, "DenseOperand"),
        (0.3, 200, 3_000_000, "DenseOperand"),
        (0.3, 200, 1_000_000, "StreamedSparseOperand"),
    ],
)
def test_dense_tiles_are_for_full_data_and_many_columns(fill, columns, max_memory, kind, device):
    x = sp.random_array((1000, 150), density=fill, format="csr", dtype="f4", rng=0)
    operand = problem_of(x, device, None, max_memory, columns).operand
    assert type(operand).__name__ == kind
    assert operand.squared_norm == pytest.approx((x.data.astype(float) ** 2).sum())


@pytest.mark.parametrize(
    ("shape", "rank", "max_memory"), [((40, 20_000), 4, "5MB"), ((200, 3000), 8, "2MB")]
)
@pytest.mark.filterwarnings("ignore:almost no component", "ignore:.* carr")
def test_tiles_leave_room_for_the_solver(shape, rank, max_memory):
    x = sp.random_array(shape, density=0.3, format="csr", dtype="f4", rng=0)
    options = {"n_init": 2, "tol": 0, "max_iter": 2, "device": "cpu"}
    assert wf.consensus_nmf(x, rank, max_memory=max_memory, **options).rel_error < 1


AWKWARD = {
    "counts": lambda rng: rng.poisson(planted(403, 157, 5)),
    "one huge feature": lambda rng: (
        planted(403, 157, 5, noise=0.1) * 1000.0 ** (np.arange(157) == 4)
    ),
    "one huge sample": lambda rng: planted(157, 403, 5, noise=0.1).T * 300.0 ** np.eye(403, 1),
    "of lower rank": lambda rng: planted(403, 157, 2),
    "far from zero": lambda rng: 100 + planted(403, 157, 5, noise=0.1),
    "uneven features": lambda rng: planted(403, 157, 5, noise=0.1) * 10 ** rng.uniform(-6, 6, 157),
    "a few cells": lambda rng: rng.random((403, 157)) < 5e-5,
    "zeros": lambda rng: np.zeros((403, 157)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_increments_reach_as_low_a_loss(name, device, monkeypatch):
    x = AWKWARD[name](np.random.default_rng(0)).astype(np.float32)
    problem = problem_of(x, device, tol=1e-4, max_iter=100)
    starts = [Start(rank, seed) for rank in (2, 5, 12) for seed in range(4)]

    def errors(kind):
        found = by_kind(kind, problem, monkeypatch, starts, len(starts))
        fits = (usages_of(problem.operand, problem.settings, f.components, False) for f in found)
        return np.array([error for _, error in fits]), sum(f.converged for f in found)

    (ours, converged), (exact, expected) = errors(DescentByIncrements), errors(Descent)
    assert np.median(ours - 1.001 * exact) < 1e-6
    assert ours.mean() < 1.02 * exact.mean() + 1e-5
    assert converged >= expected - 1


@pytest.mark.parametrize("seed", range(4))
def test_a_lone_start_converges_by_increments(seed, device, monkeypatch):
    problem = problem_of(planted(2000, 130, 5, noise=0.1), device, "float32", tol=1e-4, max_iter=90)
    assert by_kind(DescentByIncrements, problem, monkeypatch, [Start(5, seed)])[0].converged


def test_a_faded_component_leaves_its_partner_alone(device):
    problem = problem_of(X.astype(np.float32), device)
    method = Ensemble(problem, STARTS[-1:])
    method._kind = DescentByIncrements
    method.start(range(1))
    descent = method._descent
    descent.h.multipliers[2] = -descent.h.values[2] * (1 - 1e-6)
    descent.h.values[2] *= 1e-6
    descent.h.refresh_grams()
    before = descent.w.values[2].clone()
    descent._iterate(descent._add_move, relaxed=True)
    assert descent.w.values[2].equal(before)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:almost no component", "ignore:.* carr")
@pytest.mark.parametrize("fill", [0.01, 0.15])
def test_a_consensus_keeps_max_memory(fill):
    rows = sp.random_array((1000, 1000), density=fill, format="csr", dtype="f4", rng=0)
    x, budget = sp.vstack([rows] * 500, "csr"), 200 * 10**6
    options = {"n_init": 12, "tol": 0, "max_iter": 14, "random_state": 0, "device": "cuda"}
    expected = wf.consensus_nmf(x, 12, **options)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = wf.consensus_nmf(x, 12, max_memory=budget, **options)
    assert 0.4 < (torch.cuda.max_memory_allocated() - before) / budget <= 1
    assert found.rel_error == pytest.approx(expected.rel_error, rel=1e-3)
