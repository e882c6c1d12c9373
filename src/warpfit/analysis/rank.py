"""`select_rank`: check the arguments, compare the ranks, return the choice and the models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pandas as pd
import torch

from warpfit.analysis.rank_rule import recommended
from warpfit.analysis.rank_table import compared
from warpfit.data.inputs import checks
from warpfit.data.inputs.source import Source
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.sparse import densified
from warpfit.decomposition import options
from warpfit.decomposition.cp_init import update_order
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.cp_result import as_model, warn_if_degenerate
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.updates import updates_for
from warpfit.solvers.driver import warn_of_no_convergence

_MOST_FOLDS = 100
_MOST_RANKS = 1000


@dataclass(eq=False, repr=False)
class RankChoice:
    rank: int
    reason: str
    table: pd.DataFrame  # a row for each rank
    models: dict[int, Any]  # by rank: the best start, fitted to all the data

    def __repr__(self) -> str:
        return f"{self.table.to_string(float_format='{:.4g}'.format)}\n{self.reason}"


def _checked_ranks(ranks: Any) -> list[int]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, str):
        raise TypeError(f"ranks must be a list or a range, such as range(1, 9), not {ranks!r}")
    found = {checks.at_least(r, "each of ranks", 1) for r in islice(ranks, _MOST_RANKS + 1)}
    if not 0 < len(found) <= _MOST_RANKS:
        raise ValueError(f"ranks must have from 1 to {_MOST_RANKS} ranks")
    return sorted(found)


def select_rank(
    x: Any,
    ranks: Iterable[int],
    *,
    model: str = "cp",
    n_init: int = 10,
    n_folds: int = 3,
    mask: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    center: int | str | None = None,
    scale: int | str | None = None,
    ridge: float = 0,
    max_iter: int = 1000,
    tol: float = 1e-6,
    dtype: Any = None,
    precision: Precision = "highest",
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
    random_state: Any = None,
    progress: bool | None = None,
) -> RankChoice:
    """Compare `ranks` by held-out error and by stability, and recommend one. See docs/rank.md.

    Args:
        model: "cp", or "nmf" for a matrix of samples × features.
        n_init: random starts for each rank and fold.
        n_folds: parts of the cells, which are held out in turn.

    The other arguments are those of `cp`.
    """
    is_nmf = checks.one_of(model, "model", ["cp", "nmf"]) == "nmf"
    source, ranks = Source(x, mask, signed=not is_nmf), _checked_ranks(ranks)
    if source.shards.mode is not None:
        raise ValueError("ranks cannot be compared on sharded data. Give one rank, or use a sample")
    shape, n_init = source.shape, checks.starts(n_init, 2)
    if checks.at_least(n_folds, "n_folds", 2) > _MOST_FOLDS:
        raise ValueError(f"n_folds must be at most {_MOST_FOLDS}, not {n_folds}")
    if len(sizes := [size for size in shape if size > 1]) < 2:
        raise ValueError(f"x must have at least two modes longer than 1, but has shape {shape}")
    if len(sizes) == 2:  # a higher rank adds nothing to a matrix
        ranks = [rank for rank in ranks if rank <= min(sizes)] or ranks[:1]
    bounded = options.nonnegative_modes(is_nmf or nonnegative, source.names)
    standard = options.standard_for(center, scale, source.names, bounded)
    if is_nmf and (len(shape) != 2 or standard or ridge or mask is not None):
        raise ValueError(
            "model='nmf' takes a matrix, with NaN in missing cells, and no mask, center, scale or "
            "ridge. Otherwise use model='cp' with nonnegative=True"
        )
    settings = Settings(
        modes=update_order(shape, (), None),
        max_iter=checks.at_least(max_iter, "max_iter", 1),
        tol=checks.non_negative(tol, "tol"),
        ridge=checks.non_negative(ridge, "ridge"),
        updates=updates_for(len(shape), bounded),
    )
    count = len(ranks) * n_init * (n_folds + 1)
    sweeps = count * likely_sweeps(settings.max_iter, settings.tol)
    chosen = source.device_for(device, sum(ranks) // len(ranks), sweeps)
    placement = source.placement(dtype, chosen, precision, max_memory)
    rng = checks.generator(random_state)

    with working_on(chosen):
        whole = make_operand(densified(source, placement), placement, standard)
        assert isinstance(whole, DenseOperand)
        if whole.missing:
            options.warn_of_unseen_slices(whole, source, range(len(shape)))
            settings = replace(settings, ridge=settings.ridge * whole.missing.observed_share)
        folds, seeds = Folds(whole, n_folds, rng), rng.integers(2**63, size=n_init).tolist()
        table, fits = compared(folds, ranks, seeds, settings, progress)
        del folds
        rank, reason = recommended(table, by_stability=len(sizes) > 2, lowest=is_nmf)
        if not is_nmf:
            warn_if_degenerate(whole, fits[rank][0])
        models = {
            r: as_model(source, whole, fits[r], settings, None, standard, ridge) for r in ranks
        }
    if tol and not models[rank].converged:
        warn_of_no_convergence(model.upper(), max_iter)
    if is_nmf:
        given = {"dtype": dtype, "precision": precision, "device": device}
        table = table.drop(columns="core_consistency")
        return RankChoice(rank, reason, table, {r: _as_nmf(x, models[r], given) for r in ranks})
    return RankChoice(rank, reason, table, models)


def _as_nmf(x: Any, model: CPModel, given: dict[str, Any]) -> Any:
    """The estimator takes the fit over in one iteration. Its parameters are then the usual ones."""
    from warpfit.estimators.nmf import NMF

    roots, (w, h) = model.weights**0.5, model.factors
    if not roots.any():
        raise ValueError("x is all zeros, which leaves NMF nothing to fit")
    estimator = NMF(model.rank, init="custom", max_iter=1, tol=0, **given)
    estimator.fit(x, W=w * roots, H=(h * roots).T).n_iter_ += model.n_iter
    return estimator.set_params(**NMF(model.rank, **given).get_params())
