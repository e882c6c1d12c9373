"""The ranks of Tucker and PARAFAC2, which do not run on the folds of CP."""

import math
from typing import Any

from warpfit.analysis.rank.choice import RankChoice, with_doubts
from warpfit.analysis.rank.hull import candidates, judged
from warpfit.analysis.rank.in_turn import compared_in_turn
from warpfit.analysis.rank.rule import recommended
from warpfit.analysis.rank.slices import Parafac2Family
from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.work import likely_sweeps
from warpfit.decomposition.cp_result import warn_if_cancelling
from warpfit.decomposition.parafac2_fit import Problem
from warpfit.decomposition.tucker import tucker
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.ops.ragged.runs import Runs
from warpfit.runtime.memory import working_on
from warpfit.runtime.warning import keeping_filters
from warpfit.solvers.driver import warn_of_no_convergence


def of_tucker(source: CheckedInput, ranks: Any, **given: Any) -> RankChoice:
    def fit(rank: Any, **others: Any) -> TuckerModel:
        return tucker(source.original, rank, **given | others)

    with keeping_filters("Tucker did not converge"):
        models = {each: fit(each) for each in candidates(ranks, source.shape, fit)}
    table, rank, reason, doubts = judged(models, math.prod(source.shape))
    if given["tol"] and not models[rank].converged:
        warn_of_no_convergence("Tucker", given["max_iter"])
    models = {each: models[each] for each in table.index}
    return RankChoice(rank, with_doubts(reason, doubts), table, models, tuple(doubts))


def of_parafac2(
    problem: Problem,
    ranks: Any,
    n_init: int,
    n_folds: int,
    max_memory: Any,
    random_state: Any,
    progress: bool | None,
    **given: Any,
) -> RankChoice:
    numbers, source, settings = (
        checks.ranks(ranks, "ranks"),
        problem.slices.matrix,
        problem.settings,
    )
    problem.slices.require_rank(numbers[-1])
    if source.shape[1] < n_folds:
        raise ValueError(f"x has {source.shape[1]} columns, too few for {n_folds} folds of them")
    sweeps = len(numbers) * n_init * (n_folds + 1) * likely_sweeps(settings.max_iter, settings.tol)
    chosen = source.device_for(given["device"], sum(numbers) // len(numbers), sweeps)
    placement = source.placement(given["dtype"], chosen, given["precision"], max_memory)
    runs, rng = Runs(problem.slices.sizes, chosen), checks.generator(random_state)
    with working_on(chosen):
        family = Parafac2Family(
            problem.matrix(placement, numbers[-1], None), runs, n_folds, settings, rng
        )
        evidence, fits = compared_in_turn(family, numbers, n_init, progress)
        models = {r: problem.model(family.operand(r), fits[r]) for r in numbers}
        rank, reason, doubts = recommended(evidence)
        warn_if_cancelling(family.operand(rank), fits[rank][0], "PARAFAC2")
    if settings.tol and not models[rank].converged:
        warn_of_no_convergence("PARAFAC2", settings.max_iter)
    return RankChoice(
        rank, with_doubts(reason, doubts), evidence.table, models, tuple(doubts), "cells"
    )
