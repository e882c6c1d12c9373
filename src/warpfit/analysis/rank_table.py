"""Fit the ranks, and measure what `select_rank` decides by."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from warpfit.analysis.core_consistency import core_consistency
from warpfit.decomposition.congruence import congruences
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.runaway import noise_ridge
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trials import Trial, Trials
from warpfit.solvers.driver import Driver

_FOLD_SPEED_UP = 5  # an error settles long before the components do, so folds stop this much sooner


def _stability(best: State, others: Sequence[State]) -> float:
    """The median over the other starts of their matched components' mean congruence."""
    tables = congruences([factor[0].T for factor in best.factors], others)
    return float(np.median([t[linear_sum_assignment(t, maximize=True)].mean() for t in tables]))


def _held_out_errors(folds: Folds, fits: Iterator[tuple[Trial, State]]) -> dict[int, np.ndarray]:
    """For each rank, each fold's squared error. A fold's best start is chosen by its own cells."""
    best: dict[tuple[int, int], State] = {}
    for trial, state in fits:
        best[trial[:2]] = min(best.get(trial[:2], state), state, key=lambda fit: fit.loss)
    errors = {rank: np.zeros(len(folds.training)) for _, rank in best}
    for (fold, rank), state in best.items():
        model = state.weights[0], [factor[0] for factor in state.factors]
        everywhere, seen = (d.squared_residual(*model) for d in (folds.whole, folds.training[fold]))
        errors[rank][fold] = max(everywhere - seen, 0)
    return errors


def compared(
    folds: Folds,
    ranks: list[int],
    seeds: list[int],
    settings: Settings,
    progress: bool | None,
) -> tuple[pd.DataFrame, dict[int, list[State]]]:
    """The table, and each rank's fits to all the data with the best first."""
    whole, count = folds.whole, len(folds.training)
    ended: list[Trial] = []
    with progress_bar("fits", len(ranks) * len(seeds) * (count + 1), progress) as update:
        # The callback keeps the bar's clock going between results.
        driver = Driver(callback=lambda *_: update(len(ended), ""))

        def fits(chosen: Iterable[int], settings: Settings) -> Iterator[tuple[Trial, State]]:
            trials = [Trial(*trial) for trial in product(chosen, ranks, seeds)]
            for trial, state in Trials(folds, trials, settings).results(driver):
                ended.append(trial)
                yield trial, state

        by_rank: dict[int, list[State]] = {rank: [] for rank in ranks}
        for trial, state in sorted(fits([-1], settings), key=lambda found: found[1].loss):
            by_rank[trial.rank].append(state)
        noise = (noise_ridge(whole.shape, r, s[0].traces[0].rel_error) for r, s in by_rank.items())
        ridge = max(settings.ridge * (1 - 1 / count), min(noise))
        looser = replace(
            settings,
            max_iter=ceil_div(settings.max_iter, _FOLD_SPEED_UP),
            tol=settings.tol * _FOLD_SPEED_UP,
            ridge=ridge,
        )
        errors = _held_out_errors(folds, fits(range(count), looser))
        update(len(ended), "")
    rows = []
    for rank, states in by_rank.items():
        rows.append(
            {
                "train_error": states[0].traces[0].rel_error,
                "held_out_error": math.sqrt(errors[rank].sum() / (whole.squared_norm or 1)),
                "stability": _stability(states[0], states[1:]),
                "core_consistency": core_consistency(whole, states[0]),
            }
        )
    return pd.DataFrame(rows, pd.Index(ranks, name="rank")), by_rank
