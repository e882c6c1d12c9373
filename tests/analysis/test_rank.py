from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.base import clone
from tensorly.datasets import load_covid19_serology

import warpfit as wf
from tests.helpers import distance, low_rank, true_error
from warpfit.analysis.rank.rule import Evidence, in_doubt, recommended

X = low_rank((14, 9, 12), 3, noise=0.1, draw="standard_normal")
QUICK = {"n_init": 4, "max_iter": 150, "random_state": 0}


@pytest.mark.parametrize("rank", range(2, 7))
@pytest.mark.parametrize("draw", ["random", "standard_normal"])
def test_a_planted_rank_is_found(rank, draw, device):
    x = low_rank((30, 25, 20), rank, noise=0.1, seed=rank, draw=draw).astype(np.float32)
    choice = wf.select_rank(x, range(rank - 1, rank + 3), device=device, **QUICK)
    assert choice.rank == rank
    assert choice.table.loc[rank, "held_out_error"] == pytest.approx(0.1, abs=0.006)


def test_the_table_describes_the_models(device):
    choice = wf.select_rank(X, [4, 2, 3, 1, 3], device=device, **QUICK)
    table = choice.table
    assert (choice.rank, [*table.index], [*choice.models]) == (3, [1, 2, 3, 4], [1, 2, 3, 4])
    assert choice.reason.startswith("Rank 3 ")
    assert (table["held_out_error"] > table["train_error"]).all()
    assert (table["stability"][3] > 0.999, table["stability"][4] < 0.95) == (True, True)
    for rank, model in choice.models.items():
        assert table["train_error"][rank] == pytest.approx(true_error(X, model))
        solvers = [np.linalg.pinv(f * model.weights ** (1 / 3)) for f in model.factors]
        core = np.einsum("ijk,ai,bj,ck->abc", X, *solvers)
        core[np.diag_indices(rank, 3)] -= 1
        assert table["core_consistency"][rank] == pytest.approx(
            max(100 * (1 - (core**2).sum() / rank), -100)
        )
    again = wf.select_rank(X, range(1, 5), device=device, **QUICK)
    assert again.table.equals(table)


def test_a_small_budget_fits_the_same_trials_in_waves(device):
    whole, parts = (
        wf.select_rank(X, [2, 3], max_memory=m, device=device, **QUICK) for m in (None, "300kB")
    )
    assert distance(parts.table.to_numpy(), whole.table.to_numpy()) < 1e-4
    with pytest.raises(MemoryError, match="needs at least"):
        wf.select_rank(X, [10**7], device=device)


def test_missing_cells_scales_and_other_forms(device):
    seen = np.random.default_rng(0).random(X.shape) < 0.9
    holed, options = np.where(seen, X, np.nan), QUICK | {"device": device, "n_init": 3}
    expected = wf.select_rank(holed, [2, 3], **options)
    assert expected.rank == 3
    for x, mask in [
        (1e-200 * X, seen),
        (sp.coo_array(X * seen), "stored"),
        (torch.tensor(holed), None),
    ]:
        found = wf.select_rank(x, [2, 3], mask=mask, **options)
        assert distance(found.table.to_numpy(), expected.table.to_numpy()) < 1e-4


def test_exact_and_empty_data_get_the_least_rank(device):
    choice = wf.select_rank(
        low_rank(rank=2, draw="standard_normal"), range(1, 5), device=device, **QUICK
    )
    assert (choice.rank, choice.table["held_out_error"][2] < 1e-6) == (2, True)
    assert wf.select_rank(np.zeros((4, 5, 6)), [1, 2], device=device).rank == 1


@pytest.mark.parametrize("form", [pd.DataFrame, sp.csr_array])
def test_nmf(form, device):
    rng = np.random.default_rng(0)
    x = abs(
        rng.exponential(1, (80, 4)) @ rng.exponential(1, (4, 50)) + rng.normal(0, 0.5, (80, 50))
    )
    choice = wf.select_rank(form(x), range(2, 7), model="nmf", device=device, **QUICK)
    assert choice.rank == choice.table["typical_error"].idxmin() == 4
    error = choice.models[4].reconstruction_err_ / np.linalg.norm(x)
    assert error == pytest.approx(choice.table["train_error"][4], 1e-3)
    assert clone(choice.models[2]).fit(x).components_.shape == (2, 50)


def test_a_matrix_is_judged_by_its_held_out_error_alone(device):
    x = low_rank((30, 1, 20), 3, noise=0.05, draw="standard_normal")
    assert wf.select_rank(x, range(1, 6), device=device, **QUICK).rank == 3
    assert [*wf.select_rank(x[:, 0, :2], range(1, 6), tol=0, device=device, **QUICK).models] == [
        1,
        2,
    ]


def test_amino_acids(data, device):
    x = wf.read(data / "tensors/amino_acids.npz")
    choice = wf.select_rank(x, range(2, 6), device=device, **QUICK | {"n_init": 5})
    assert (choice.rank, choice.hold_out, choice.doubts) == (3, "fibers", ())
    assert choice.models[3].rel_error == pytest.approx(0.025049, abs=1e-5)
    assert choice.table["core_consistency"].min() >= -100
    assert wf.select_rank(x, range(1, 6), model="tucker", device=device).rank == (3, 3, 3)


def test_a_component_that_half_of_the_starts_miss_is_not_advised(data, device):
    x = wf.read(data / "tensors/amino_acids.npz")
    choice = wf.select_rank(x, [3, 4], nonnegative=True, random_state=0, device=device)
    assert (choice.rank, "Rank 4 predicts better, but only" in choice.reason) == (3, True)


def test_starts_that_grow_under_a_mask_of_scatter_are_held(device):
    emission, excitation = np.arange(270, 521, 10), np.arange(240, 361, 10)
    emitted = np.exp(-(((emission[:, None] - [305, 355, 430]) / [20, 35, 45]) ** 2))
    absorbed = np.exp(-(((excitation[:, None] - [272, 282, 320]) / [14, 20, 28]) ** 2))
    rng = np.random.default_rng(0)
    x = np.einsum("ir,jr,kr->ijk", rng.uniform(10, 100, (20, 3)), emitted, absorbed)
    x = np.where(emission[:, None] > excitation + 12, x + rng.normal(size=x.shape), np.nan)
    choice = wf.select_rank(x, [2, 3, 4], nonnegative=True, random_state=0, device=device)
    assert (choice.rank, choice.models[3].ridge > 0) == (3, True)
    assert (
        wf.match(choice.models[3], [x[:, 0, :3] > 0, emitted, absorbed], modes=[1, 2]).score > 0.99
    )


def test_serology_has_too_few_fibres_to_hold_out(device):
    x = np.asarray(load_covid19_serology().tensor)
    select = partial(wf.select_rank, x, range(1, 4), random_state=0, device=device)
    assert (select().rank, select().hold_out, select(hold_out="fibers").rank) == (2, "cells", 1)


def test_a_few_wild_samples_do_not_hide_programmes(data, device):
    counts = sp.load_npz(data / "genes/kang_ifnb_counts.npz")
    x = counts[:, wf.gene_programs(counts, 1, n_top_genes=1000, n_init=2).genes].toarray()
    options = {"model": "nmf", "n_init": 4, "dtype": "float32", "random_state": 0}
    assert wf.select_rank(x / x.std(0), [3, 6], device=device, **options).rank == 6


@pytest.mark.parametrize("ranks", [(1, 1, 1), (2, 3, 4), (4, 2, 2)])
@pytest.mark.parametrize(("noise", "missing"), [(0, 0), (0.1, 0), (0.1, 0.1)])
def test_tuckers_planted_ranks_are_found(ranks, noise, missing, device):
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=pair) for pair in zip((20, 15, 12), ranks, strict=True)]
    core = np.linalg.qr(rng.normal(size=(ranks[1] * ranks[2], ranks[0])))[0].T.reshape(ranks)
    x = np.einsum("abc,ia,jb,kc->ijk", core, *factors)
    x += rng.normal(0, noise * x.std(), x.shape)
    x[rng.random(x.shape) < missing] = np.nan
    choice = wf.select_rank(x, range(1, 6), model="tucker", max_iter=60, device=device)
    assert (choice.rank, choice.models[choice.rank].rank) == (ranks, ranks)
    assert choice.table["size"].is_monotonic_increasing


def test_tuckers_ranks_may_be_listed():
    x = 1 / (1 + np.indices((30, 30, 30)).sum(0) ** 0.5) + np.random.default_rng(0).random(
        (30,) * 3
    )
    choice = wf.select_rank(x, [(2, None, 2), (1, 1, 1)], model="tucker", max_iter=3, tol=0)
    assert choice.table["size"].to_dict() == {(1, 1, 1): 91, (2, 30, 2): 1140}


def evidence_of(errors, shares, degenerate=()):
    table = pd.DataFrame({"held_out_error": errors, "recurrence": shares}, [1, 2, 3])
    by_fold = {rank: np.full(3, error) for rank, error in enumerate(errors, 1)}
    return Evidence(table, by_fold, dict.fromkeys(degenerate, "it is degenerate"), False)


@pytest.mark.parametrize(
    ("evidence", "rank", "words", "doubt"),
    [
        (([0.5, 0.1009, 0.1], [1, 1, 1]), 2, "within 1% of the lowest", ""),
        (([0.5, 0.1, 0.09], [1, 1, 0.7]), 2, "Rank 3 predicts better, but only 70%", ""),
        (([0.5, 0.1, 0.09], [1, 1, 1], [3]), 2, "it is degenerate", ""),
        (([0.5, 0.3, 0.1], [1, 1, 0.7]), 2, "Rank 3 predicts", "predicts 8% more"),
        (([0.5, 0.1, 0.2], [1, 0.8, 0.2]), 2, "lowest", "Only 80% of the starts"),
        (([0.5, 0.2, 0.1], [1, 0.5, 1]), 3, "lowest", "try larger ones"),
        (([0.5, 0.1, 0.2], [0.1, 0.2, 0.3]), 2, "lowest", "No rank is stable"),
        (([1.1, 1.2, 1.3], [1, 1, 1]), 1, "lowest", "no better than zero"),
        (([0.5, 1e-7, 1e-9], [1, 1, 1]), 2, "fits exactly", ""),
    ],
)
def test_the_rule(evidence, rank, words, doubt):
    advice = recommended(evidence_of(*evidence))
    assert (advice.rank, words in advice.reason) == (rank, True)
    assert [doubt in text for text in advice.doubts] == [True] * bool(doubt)


def test_more_starts_go_only_to_ranks_that_they_could_decide():
    assert in_doubt(evidence_of([0.5, 0.2, 0.1], [1, 0.8, 0.4])) == [2]
    assert in_doubt(evidence_of([0.5, 0.2, 0.3], [0.9, 1, 0.7])) == []


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [
        (3, {}, "ranks must be a list or a range"),
        ([], {}, "ranks must have from 1"),
        (range(10**12), {}, "each of ranks must be at least 1"),
        (range(1, 10**12), {}, "ranks must have from 1 to 1000"),
        ([1], {"n_init": 1}, "n_init must be at least 2"),
        ([1], {"n_folds": 1}, "n_folds must be at least 2"),
        ([1], {"model": "pca"}, "model must be 'cp', 'nmf', 'tucker' or 'parafac2'"),
        ([1], {"hold_out": "rows"}, "hold_out must be"),
        ([1], {"model": "tucker", "ridge": 0.1}, "Leave out hold_out and ridge"),
        ([(1, 2)], {"model": "tucker"}, "rank has 2 entries"),
        (3, {"model": "tucker"}, "ranks must be a list or a range"),
        ([1], {"model": "nmf"}, "takes a matrix"),
    ],
)
def test_bad_options(ranks, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wf.select_rank(X, ranks, **options)
