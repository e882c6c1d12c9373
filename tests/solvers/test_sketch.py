"""Compress, fit, polish: the result is that of a fit to the data itself, in far fewer passes."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import DTYPES, dense, dense_model, distance, low_rank, normal, true_error, wide
from tests.large import hard, sketching_always
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.operands import stream
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.dense import DenseBuilder
from warpfit.solvers.als import sketching
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.updates import updates_for

HARD = hard((70, 64, 60), 4)


@pytest.fixture
def sketches():
    """Any tensor is large enough. It lists whether each attempt at a sketch was kept."""
    with sketching_always() as kept:
        yield kept


def direct(fit, *arguments, **options):
    with patch.object(sketching, "applies", return_value=False):
        return fit(*arguments, **options)


def operand_of(x, device="cpu"):
    return make_operand(CheckedInput(x, None), Placement(torch.float64, torch.device(device)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (HARD, {}),
        (np.asfortranarray(HARD), {"n_init": 3, "init": "random"}),
        (HARD * 1e-15, {"ridge": 1e-3}),
        (hard((90, 6, 80), 4), {"n_init": 2}),
        (hard((24, 20, 22, 26), 4), {"n_init": 2}),
        (low_rank((70, 64, 60), 4, noise=0.1), {"nonnegative": True, "n_init": 2}),
        (low_rank((70, 64, 60), 4, noise=0.1), {"nonnegative": [1]}),
    ],
)
def test_the_fit_is_as_good_as_one_with_no_sketch(x, options, dtype, device, sketches):
    options = options | {"dtype": dtype, "device": device, "random_state": 0}
    model, plain = wf.cp(x, 4, **options), direct(wf.cp, x, 4, **options)
    assert sketches == [True]
    assert model.converged
    assert model.rel_error <= plain.rel_error * (1 + (1e-3 if "ridge" in options else 1e-6))
    assert wf.match(model, plain).score > 0.99
    assert model.rel_error == pytest.approx(distance(model.to_dense(), x), 1e-5)
    assert len(model.history) == model.n_iter
    assert model.history[-1] == pytest.approx(model.rel_error)
    assert all((model.factors[mode] >= 0).all() for mode in model.nonnegative)


@pytest.mark.parametrize(
    ("dtype", "noise", "most"), [("float32", 1e-4, 1.05e-4), ("float64", 0, 1e-12)]
)
def test_a_nearly_exact_fit_stays_so(dtype, noise, most, device, sketches):
    x = hard((50, 45, 40), 3, noise)
    model = wf.cp(x, 3, dtype=dtype, device=device, random_state=0)
    assert sketches == [True]
    assert true_error(x, model) < most


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("congruence", [0, 0.8])
def test_a_weak_component_is_not_lost(congruence, seed, device, sketches):
    rng = np.random.default_rng(seed)
    mix = np.linalg.cholesky(congruence + (1 - congruence) * np.eye(4)).T
    factors = [np.linalg.qr(rng.normal(size=(n, 4))).Q @ mix for n in (220, 210, 200)]
    strong = dense([1, 1, 1, 0], factors)
    x = strong + dense([0, 0, 0, 0.01 * np.linalg.norm(strong)], factors)
    x += rng.normal(0, 0.1 * x.std(), x.shape)
    model = wf.cp(x, 4, n_init=4, device=device, random_state=seed)
    assert sketches == [True]
    cosines = np.prod(
        [own[:, 3] @ found for own, found in zip(factors, model.factors, strict=True)], 0
    )
    assert abs(cosines[-1]) > 0.95
    assert model.rel_error <= direct(wf.cp, x, 4, init=(model.weights, factors)).rel_error * (
        1 + 1e-5
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "x",
    [
        wide(normal(50, 45, 40)),
        np.random.default_rng(0).random((50, 45, 40)),  # its mean is one component of the four
        low_rank((50, 45, 40), 30, draw="standard_normal"),
        dense(1 / np.arange(1, 41), [wide(normal(n, 40)) for n in (50, 45, 40)]),
    ],
    ids=["noise", "uniform noise", "a higher rank", "a slowly falling spectrum"],
)
def test_a_sketch_that_would_lose_something_changes_nothing(x, device, sketches):
    options = {"n_init": 2, "max_iter": 30, "device": device, "random_state": 0}
    model = wf.cp(x, 4, **options)
    assert sketches == [False]
    np.testing.assert_array_equal(model.history, direct(wf.cp, x, 4, **options).history)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["orl_faces", "cbcl_faces"])
def test_photographs_are_fitted_with_no_sketch(name, data, sketches):
    wf.cp(np.load(data / "images" / f"{name}.npz")["x"], 4, max_iter=24)
    assert sketches == [False]


def test_some_options_keep_every_sweep_on_the_data(sketches):
    first = wf.cp(HARD, 4, tol=0, max_iter=30)
    assert first.n_iter == 30
    wf.cp(HARD, 4, init=first, n_init=2)
    wf.cp(HARD, 4, mask=HARD.max() > HARD)
    wf.cp(HARD[0], 4)
    assert not sketches


def test_sweeps_on_the_sketch_count_and_report_the_true_error(sketches):
    seen = []
    model = wf.cp(HARD, 4, callback=lambda *report: seen.append(report), random_state=0)
    counts, errors = np.array(seen).T
    assert (np.diff(counts) > 0).all()
    assert counts[-1] == model.n_iter
    np.testing.assert_allclose(errors, model.history[counts.astype(int) - 1], 1e-9)
    stopped = wf.cp(HARD, 4, callback=lambda n_iter, _: n_iter >= 12, random_state=0)
    assert (stopped.n_iter, stopped.converged) == (12, False)
    assert stopped.rel_error == pytest.approx(true_error(HARD, stopped), 1e-9)
    assert stopped.rel_error == pytest.approx(model.history[11], 1e-9)
    with pytest.warns(match="did not converge"):
        assert wf.cp(HARD, 4, max_iter=25, tol=1e-15).n_iter == 25


def test_a_fit_that_converges_in_few_sweeps_does_so_under_any_higher_limit(sketches):
    enough = direct(wf.cp, HARD, 4, random_state=0).n_iter + 6
    assert all(wf.cp(HARD, 4, max_iter=enough + n, random_state=0).converged for n in range(25))


def test_the_sweeps_of_an_exchange_count_and_can_be_stopped(sketches):
    x, seen = hard((100, 90, 80), 3, 0.02), []
    weak = low_rank(x.shape, 1, draw="standard_normal")
    x += 0.01 * np.linalg.norm(x) / np.linalg.norm(weak) * weak
    model = wf.cp(x, 4, callback=lambda *report: seen.append(report), random_state=0)
    assert model.rel_error < 0.0201 < 0.022 < direct(wf.cp, x, 4, random_state=0).rel_error
    counts, errors = np.array(seen).T
    assert (np.diff(counts) > 0).all()
    assert (np.diff(model.history) <= 1e-12).all()
    np.testing.assert_allclose(errors, model.history[counts.astype(int) - 1], 1e-4)
    for limit in counts:
        stopped = wf.cp(x, 4, callback=lambda n, _, limit=limit: n >= limit, random_state=0)
        assert (stopped.n_iter, stopped.rank) == (limit, 4)
        assert stopped.rel_error == pytest.approx(true_error(x, stopped), 1e-9)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_checkpoint_resumes_on_the_sketch_and_in_the_polish(nonnegative, device, tmp_path):
    x, checks = low_rank((40, 36, 32), 3, noise=0.1), []
    options = {"n_init": 3, "nonnegative": nonnegative, "device": device, "random_state": 0}
    with sketching_always():
        whole = wf.cp(x, 3, callback=lambda n_iter, _: checks.append(n_iter), **options)
    for stop in (1, len(checks) // 2, len(checks) - 1, len(checks)):
        left, path = iter(range(stop - 1, -1, -1)), tmp_path / str(stop)
        with sketching_always() as kept:
            wf.cp(x, 3, checkpoint=path, callback=lambda *_, left=left: not next(left), **options)
        assert kept == [True]
        resumed = wf.cp(x, 3, checkpoint=path, **options)  # which would not choose a sketch
        np.testing.assert_array_equal(resumed.history, whole.history)
        np.testing.assert_array_equal(resumed.recurrence, whole.recurrence)


def test_a_streamed_fit_takes_few_passes(device, sketches, monkeypatch):
    x, sent, load = hard((200, 190, 180), 4), [], stream.Stream._load
    monkeypatch.setattr(DenseBuilder, "_fits_on_device", lambda self: not self.max_memory)
    monkeypatch.setattr(stream.Stream, "_load", lambda *a: sent.append(slab := load(*a)) or slab)
    model = wf.cp(x, 4, n_init=4, device=device, max_memory=x.nbytes // 3, random_state=0)
    assert 3 < sum(slab.x.nbytes for slab in sent) / x.nbytes <= 15 < model.n_iter
    held = wf.cp(x, 4, n_init=4, device=device, random_state=0)
    assert sketches == [True, True]
    assert distance(dense_model(model), dense_model(held)) < 1e-6


def test_only_jobs_that_gain_get_a_sketch():
    def pays(shape, rank, starts, slowdown=1):
        operand = DenseOperand(torch.ones(()).expand(shape), [0, 1, 2], "highest")
        operand.slowdown = slowdown
        return sketching.pays(operand, sketching.widths_for(shape, rank), rank, rank * starts)

    assert pays((300,) * 3, 12, 1)
    assert not pays((40,) * 3, 3, 8)
    assert not pays((300,) * 3, 200, 1)
    assert not pays((10**6, 30, 30), 32, 1)
    assert pays((150,) * 3, 4, 1, slowdown=64) > pays((150,) * 3, 4, 1)


@pytest.mark.parametrize("fibres", [False, True])
def test_a_folds_sketch_knows_nothing_of_its_held_out_cells(fibres, device, sketches):
    x, settings = hard((70, 64, 60), 2), Settings(range(3), 100, 1e-6, 0, updates_for(3))
    factors = [normal(2, 3, size, device=device) / size for size in x.shape]

    def sketched(x):
        folds = Folds(operand_of(x, device), 3, np.random.default_rng(0), fibres=fibres)
        with patch.object(sketching, "_serves", return_value=True):
            return folds.training[1], folds.sketches([2], 4, settings)[1]

    training, sketch = sketched(x)
    seen = training.observed_cells().numpy(force=True)
    _, other = sketched(np.where(seen, x, x[::-1, ::-1] * 0.9))
    for ours, theirs in zip(*(s.mttkrps(factors, range(3)) for s in (sketch, other)), strict=True):
        assert distance(ours, theirs) < 1e-12
    # It has the training cells' signal, and exact zeros in the others.
    identities = [torch.eye(n, dtype=torch.float64, device=device) for n in sketch.core.shape]
    core = wide(sketch.core.ttm_chain([None] * 3))
    cells = np.einsum(
        "abc,ai,bj,ck->ijk", core, *map(wide, sketch.expanded(identities, range(3))), optimize=True
    )
    assert not cells[~seen].any()
    assert distance(cells, hard(x.shape, 2, 0) * seen) < 0.06
    model = factors[0].new_ones(3), [factor[0] for factor in factors]
    added = np.sum((wide(dense(model[0], [f.T for f in model[1]])) - cells)[seen] ** 2)
    outside = training.squared_norm - np.sum(cells**2)
    assert sketch.squared_residual(*model) == pytest.approx(outside + added, 1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"nonnegative": True}, {"hold_out": "cells"}, {"dtype": "float32"}]
)
def test_ranks_are_judged_as_with_no_sketch(options, device, sketches):
    x = low_rank((70, 64, 60), 3, noise=0.1) if "nonnegative" in options else hard((70, 64, 60), 3)
    options = options | {"n_init": 4, "device": device, "random_state": 0}
    choice, plain = (
        wf.select_rank(x, [2, 3, 4], **options),
        direct(wf.select_rank, x, [2, 3, 4], **options),
    )
    assert sketches == [True] * 4
    assert choice.rank == plain.rank == 3
    for column in ("train_error", "held_out_error"):
        np.testing.assert_allclose(choice.table[column], plain.table[column], 3e-3)
    for model in choice.models.values():
        assert model.rel_error == pytest.approx(true_error(x, model), 1e-7)
        assert len(model.history) == model.n_iter
