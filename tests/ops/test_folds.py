"""Held-out cells, and the update that works around them."""

from functools import partial

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import DTYPES, distance, low_rank
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.operands.make import make_operand
from warpfit.ops import als_update, fold_update
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.als import compiled
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.trials import Trial, Trials
from warpfit.solvers.als.updates import updates_for
from warpfit.solvers.driver import Driver

X = low_rank((14, 9, 12), 3, noise=0.1, draw="standard_normal")


def folds_of(x, count, dtype=torch.float64, device="cpu"):
    whole = make_operand(CheckedInput(x, None), Placement(dtype, torch.device(device)))
    return Folds(whole, count, np.random.default_rng(0), fibres=len(whole.shape) > 2)


@pytest.mark.parametrize("shape", [(14, 9, 12), (2, 3, 30), (20, 7), (4, 5, 3, 6)])
@pytest.mark.parametrize("count", [2, 3, 5, 17])
def test_folds_hold_out_each_fibre_once_and_no_whole_slice(shape, count):
    parts = folds_of(np.asfortranarray(np.ones(shape)), count).training
    held = np.array([part.ttm_chain([None] * len(shape)).numpy() == 0 for part in parts])
    assert (held.sum(0) == 1).all()
    if len(shape) > 2:
        assert (held.any(axis := 1 + np.argmin(shape)) == held.all(axis)).all()
    assert all(seen.all() for part in parts if part.missing for seen in part.missing.seen)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "ranks", "count", "nonnegative"),
    [
        ((14, 9, 12), (1, 3), 3, ()),
        ((900, 5, 4), (2,), 2, (0, 2)),
        ((5, 6, 4, 7), (2, 3), 5, ()),
        ((150, 140), (2, 64), 3, (0, 1)),
        ((40, 41, 42), (35,), 16, ()),
    ],
)
def test_blocks_take_the_steps_of_a_normal_matrix_for_each_row(
    shape, ranks, count, nonnegative, dtype, device, monkeypatch
):
    # No graph, which compute-sanitizer's uncached memory would not allow.
    monkeypatch.setattr(Graphs, "replay", lambda _, step, *__, **___: step)
    monkeypatch.setattr(compiled, "applies", lambda *_: False)
    x = low_rank(shape, 3, noise=0.2)
    settings = Settings(range(len(shape)), 6, 0, 0.01, updates_for(len(shape), nonnegative))

    def fitted(chosen, dtype, device):
        trials = [Trial(fold, rank, 7) for fold in chosen for rank in ranks]
        return dict(Trials(folds_of(x, count, dtype, device), trials, settings).results(Driver()))

    for chosen in ([0, count - 1], [-1]):
        found = fitted(chosen, dtype, device)
        with monkeypatch.context() as patch:
            patch.setattr(fold_update, "LARGEST_RANK", 0)
            # With no cell held out, a sweep would not go by rows, and would damp differently.
            by_rows = partial(als_update.by_rows, row_grams=None, nonnegative=False)
            patch.setattr(als_update, "als_update", by_rows)
            expected = fitted(chosen, dtype, device)
        limit = 1e-8 if dtype == torch.float64 else 5e-3
        for trial, state in found.items():
            assert distance(state.weights, expected[trial].weights) < limit
            assert distance(state.factors[1], expected[trial].factors[1]) < limit
            assert distance(state.traces[0].history(), expected[trial].traces[0].history()) < limit


def test_a_fold_is_fitted_in_a_graph_as_cp_fits_it_with_a_mask(device):
    folds, settings = (
        folds_of(X, 3, device=device),
        Settings(range(3), 500, 1e-10, 0, updates_for(3)),
    )
    trials = [Trial(fold, 3, seed) for fold in range(3) for seed in range(4)]
    fits = dict(Trials(folds, trials, settings).results(Driver()))
    for fold, part in enumerate(folds.training):
        mask = part.ttm_chain([None] * 3).numpy(force=True) != 0
        found = min(fits[trial].traces[0].rel_error for trial in trials if trial.fold == fold)
        assert found == pytest.approx(wf.cp(X, 3, mask=mask, tol=1e-10).rel_error, 1e-7)
