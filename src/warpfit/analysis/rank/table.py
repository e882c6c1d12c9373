"""Fit the ranks, and measure what `select_rank` decides by."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from warpfit.analysis.rank.core_consistency import core_consistency
from warpfit.analysis.rank.rule import MARGIN, Evidence, in_doubt
from warpfit.data.operands.protocols import Operand
from warpfit.decomposition.congruence import ALIKE, congruences
from warpfit.decomposition.cp_result import is_degenerate
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.polish import on_sketch
from warpfit.solvers.als.runaway import any_run_away, growth, noise_ridge
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trials import PolishedTrials, Trial, Trials
from warpfit.solvers.driver import Driver

_FOLD_SPEED_UP = 5  # an error settles long before the components do, so folds stop this much sooner
MORE_STARTS = 3  # times as many again, for a rank whose recurrence is in doubt
FAR = 0.1  # above the best loss. Nearer starts differ in what they make of the noise

Fits = dict[Trial, State]
_loss = attrgetter("loss")


class Comparison(NamedTuple):
    evidence: Evidence
    fits: dict[int, list[State]]  # to all the data, with the best first
    ridges: dict[int, float]  # that they were fitted under


def matched(fits: Sequence[State]) -> np.ndarray:
    """`(fits, rank)`: the congruence of each component of the first with its match in each."""
    tables = congruences([factor[0].T for factor in fits[0].factors], fits)
    return np.array([table[linear_sum_assignment(table, maximize=True)] for table in tables])


def flaw_of(whole: Operand, best: State) -> str:
    if is_degenerate(whole, best):
        return "it is degenerate: some of its components cancel each other"
    has_twins = best.cosines().triu(1).max() >= ALIKE
    return "two of its components are nearly the same" if has_twins else ""


def weakest_recurrence(losses: Sequence[float], found: np.ndarray, stuck_from: float) -> float:
    """A start that is so far above the first's loss is stuck, and has no other opinion.

    Up to half of the starts are passed over so. `found` is what `matched` gives.
    """
    unstuck = sum(loss - losses[0] <= stuck_from for loss in losses)
    return float((found[: max(unstuck, len(losses) // 2, 2)] >= ALIKE).mean(0).min())


def _stuck_from(whole: Operand, best: State) -> float:
    """Half of the least that a whole component gains."""
    observed = whole.missing.observed_share if whole.missing else 1
    least_gain = float(best.unique_squares().min()) * observed / (whole.squared_norm or 1)
    return max(least_gain / 2, FAR * best.loss)


def for_folds(settings: Settings) -> Settings:
    max_iter = ceil_div(settings.max_iter, _FOLD_SPEED_UP)
    return replace(settings, max_iter=max_iter, tol=settings.tol * _FOLD_SPEED_UP)


def _best_of(fits: Iterable[tuple[Trial, State]], whole: Operand, sketched: Container[int]) -> Fits:
    """Of each fold and rank, by the fold's own cells.

    A fold's sketch lacks the noise that would part starts of nearly one loss. Spare components can
    then make a few too large or too small in the held-out cells, so the middle one is taken.
    """
    tied: dict[tuple[int, int], list[tuple[Trial, State]]] = {}
    for trial, state in fits:
        own = sorted([*tied.get(trial[:2], []), (trial, state)], key=lambda fit: fit[1].loss)
        of_noise = trial.rank * sum(whole.shape) / math.prod(whole.shape)
        is_blurred = trial.fold >= 0 and trial.fold in sketched
        near = [fit for fit in own if fit[1].loss <= own[0][1].loss * (1 + of_noise)]
        tied[trial[:2]] = near if is_blurred else own[:1]
    by_size = (sorted(own, key=lambda fit: growth(whole, fit[1])) for own in tied.values())
    return dict(own[(len(own) - 1) // 2] for own in by_size)


def _held_out_sums(folds: Folds, best: Fits, by_sample: bool) -> dict[int, np.ndarray]:
    """For each rank, `(folds, 2, samples)`: the squared error and the data's squares.

    Unless `by_sample`, there is one sum for all, and a fold's models share their passes.
    """
    sums: dict[int, list[np.ndarray]] = {trial.rank: [] for trial in best}
    for fold, training in enumerate(folds.training):
        own = {trial.rank: state for trial, state in best.items() if trial.fold == fold}
        models = [(fit.weights[0], [factor[0] for factor in fit.factors]) for fit in own.values()]
        everywhere, seen = (
            np.array(
                [data.slice_sums(*model, 0)[:2].numpy(force=True) for model in models]
                if by_sample
                else [[[error], [data.squared_norm]] for error in data.squared_residuals(models)]
            )
            for data in (folds.whole, training)
        )
        for rank, held_out in zip(own, (everywhere - seen).clip(min=0), strict=True):
            sums[rank].append(held_out)
    return {rank: np.array(by_fold) for rank, by_fold in sums.items()}


def _typical_error(sums: np.ndarray) -> float:
    """The geometric mean of the samples' relative errors, which a few wild ones hardly move."""
    errors, squares = sums
    ratios = (errors[squares > 0] / squares[squares > 0]).clip(min=1e-32)
    return math.exp(np.log(ratios).mean() / 2) if len(ratios) else 0.0


def _evidence(
    folds: Folds, fits: dict[int, list[State]], sums: dict[int, np.ndarray], by_sample: bool
) -> Evidence:
    whole, rows, by_fold = folds.whole, {}, {}
    can_rotate = sum(size > 1 for size in whole.shape) < 3 and not by_sample
    for rank, (best, *_) in fits.items():
        found, losses = matched(fits[rank]), [fit.loss for fit in fits[rank]]
        rows[rank] = {
            "train_error": best.traces[0].rel_error,
            "held_out_error": math.sqrt(sums[rank][:, 0].sum() / (whole.squared_norm or 1)),
            "stability": np.median(found[1:].mean(1)),
        }
        if by_sample:
            rows[rank]["typical_error"] = _typical_error(sums[rank].sum(0))
            by_fold[rank] = np.array([*map(_typical_error, sums[rank])])
        else:
            rows[rank]["core_consistency"] = core_consistency(whole, best)
            by_fold[rank] = sums[rank][:, 0].sum(1)
        rows[rank]["recurrence"] = weakest_recurrence(losses, found, _stuck_from(whole, best))
    return Evidence(
        pd.DataFrame.from_dict(rows, "index").rename_axis("rank"),
        by_fold,
        {rank: flaw for rank in fits if not can_rotate and (flaw := flaw_of(whole, fits[rank][0]))},
        can_rotate,
        0 if by_sample else MARGIN,  # NMF's programmes each take a tiny share of a noisy error
    )


def compared(
    folds: Folds,
    ranks: list[int],
    n_init: int,
    rng: np.random.Generator,
    settings: Settings,
    progress: bool | None,
    *,
    by_sample: bool,
) -> Comparison:
    """`by_sample` is for NMF, whose samples count alike."""
    whole, count = folds.whole, len(folds.training)
    seeds, more = np.split(rng.integers(2**63, size=n_init * (1 + MORE_STARTS)), [n_init])
    ended: list[Trial] = []
    by_rank: dict[int, list[State]] = {rank: [] for rank in ranks}
    ridges = dict.fromkeys(ranks, settings.ridge)
    sketches = folds.sketches(ranks, n_init, settings)
    with progress_bar("fits", total := len(ranks) * n_init * (count + 1), progress) as update:
        # The callback keeps the bar's clock going between results.
        driver = Driver(callback=lambda *_: update(min(len(ended), total), ""))

        def fits(
            own: Iterable[int], ranks: list[int], seeds: np.ndarray, stage: Settings
        ) -> Iterator[tuple[Trial, State]]:
            trials = [*map(Trial._make, product(own, ranks, seeds.tolist()))]
            stage = on_sketch(stage) if trials[0].fold in sketches else stage
            for trial, state in Trials(folds, trials, stage, sketches).results(driver):
                ended.append(trial)
                yield trial, state

        def polished(found: Iterable[tuple[Trial, State]], stage: Settings) -> Fits:
            best = _best_of(found, whole, sketches)
            rough = {trial: state for trial, state in best.items() if trial.fold in sketches}
            return best | dict(PolishedTrials(folds, rough, stage).results(driver))

        def fit_whole(ranks: list[int], seeds: np.ndarray) -> None:
            for ridge in sorted({ridges[rank] for rank in ranks}):
                own, stage = (
                    [r for r in ranks if ridges[r] == ridge],
                    replace(settings, ridge=ridge),
                )
                found = dict(fits([-1], own, seeds, stage))
                for trial, state in polished(found.items(), stage).items():
                    # The first is one from the true data, whatever a sketch says of the others.
                    earlier = by_rank[trial.rank]
                    first, *rest = sorted([*earlier[:1], state], key=_loss)
                    rest += [f for t, f in found.items() if t.rank == trial.rank and t != trial]
                    by_rank[trial.rank] = [first, *sorted(rest + earlier[1:], key=_loss)]

        fit_whole(ranks, seeds)
        gentle = min(
            noise_ridge(whole.shape, r, s[0].traces[0].rel_error) for r, s in by_rank.items()
        )
        # Starts that grow in the missing cells would disagree there, however real their components.
        if settings.tol and not settings.ridge:
            loose = [rank for rank in ranks if any_run_away(whole, by_rank[rank], settings)]
            by_rank.update({rank: [] for rank in loose})
            ridges.update(dict.fromkeys(loose, gentle))
            fit_whole(loose, seeds)
        looser = replace(for_folds(settings), ridge=max(settings.ridge * (1 - 1 / count), gentle))
        best = polished(fits(range(count), ranks, seeds, looser), looser)
        sums = _held_out_sums(folds, best, by_sample)
        evidence = _evidence(folds, by_rank, sums, by_sample)
        if doubtful := in_doubt(evidence):
            fit_whole(doubtful, more)
            evidence = _evidence(folds, by_rank, sums, by_sample)
        update(total, "")
    return Comparison(evidence, by_rank, ridges)
