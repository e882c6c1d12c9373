"""Tucker's ranks, by error against size: the elbow of their convex hull (Ceulemans and Kiers)."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from warpfit.analysis.rank.rule import EXACT
from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.tucker_init import check_ranks
from warpfit.decomposition.tucker_model import TuckerModel

Ranks = tuple[int, ...]
_MOST_FITS, _MOST_GIVEN = 24, 1000
_CLEAR_ELBOW = 4  # times the gain for each number after it


def _size(ranks: Any, shape: Sequence[int]) -> Any:
    """The numbers in the factors and the core."""
    return sum(rank * size for rank, size in zip(ranks, shape, strict=True)) + math.prod(ranks)


def _hull(sizes: np.ndarray, losses: np.ndarray) -> list[int]:
    """The places of the models that no mix of a smaller and a larger one beats."""
    order = np.lexsort([losses, sizes])
    falling = np.minimum.accumulate(losses[order])
    hull: list[int] = []
    for new in order[np.diff(falling, prepend=np.inf) < 0]:
        while len(hull) > 1:
            a, b = hull[-2:]
            if (losses[a] - losses[b]) * (sizes[new] - sizes[b]) > (losses[b] - losses[new]) * (
                sizes[b] - sizes[a]
            ):
                break
            hull.pop()
        hull.append(int(new))
    return hull


def _promising(largest: TuckerModel, choices: list[list[int]]) -> list[Ranks]:
    """The core's leading corners give the error of every combination at once, nearly."""
    core = to_numpy(largest.core).astype(float)
    kept = (core / (abs(core).max() or 1)) ** 2
    for axis in range(kept.ndim):
        kept = kept.cumsum(axis)
    kept *= largest.explained_variance / (kept.max() or 1)
    grid = np.stack(np.meshgrid(*choices, indexing="ij")).reshape(len(choices), -1)
    # A rank above the product of the others adds nothing.
    useful = grid[:, (grid**2 <= grid.prod(0)).all(0)]
    grid = useful if useful.size else grid
    losses = (1 - kept[tuple(grid - 1)]).clip(min=EXACT**2)
    hull = _hull(_size(grid, largest.shape), losses)
    bends = -np.diff(np.log(-np.diff(losses[hull]) / np.diff(_size(grid[:, hull], largest.shape))))
    inner = np.argsort(-bends)[: _MOST_FITS - 2] + 1
    return [tuple(grid[:, hull[place]].tolist()) for place in {0, *inner, len(hull) - 1}]


def candidates(ranks: Any, shape: tuple[int, ...], fit: Callable[..., TuckerModel]) -> list[Ranks]:
    """Those that are given for each mode, or the best combinations of single numbers."""
    given = [*islice(ranks, _MOST_GIVEN + 1)] if isinstance(ranks, Iterable) else []
    if 0 < len(given) <= _MOST_GIVEN and any(isinstance(each, (tuple, list)) for each in given):
        pairs = (zip(check_ranks(each, shape), shape, strict=True) for each in given)
        return [*{tuple(rank or size for rank, size in each) for each in pairs}]
    numbers = checks.ranks(given if given and not isinstance(ranks, str) else ranks, "ranks")
    choices = [sorted({min(rank, size) for rank in numbers}) for size in shape]
    return _promising(fit([own[-1] for own in choices], nonnegative=False), choices)


def judged(
    models: dict[Ranks, TuckerModel], cells: int
) -> tuple[pd.DataFrame, Ranks, str, list[str]]:
    """The table, the recommended ranks, the reason and the doubts. `cells` are those observed."""
    rows = {r: {"size": _size(r, m.shape), "train_error": m.rel_error} for r, m in models.items()}
    index = pd.Index([*rows], name="rank", tupleize_cols=False)
    table = pd.DataFrame([*rows.values()], index).sort_values("size", kind="stable")
    sizes, losses = table["size"].to_numpy(), table["train_error"].to_numpy().clip(min=EXACT) ** 2
    hull = _hull(sizes, losses)
    gains = [(losses[a] - losses[b]) / (sizes[b] - sizes[a]) for a, b in pairwise(hull)]
    elbows = np.full(len(table), np.nan)
    elbows[hull[1:-1]] = np.divide(gains[:-1], gains[1:])
    table["elbow"], doubts = elbows, []
    if losses[best := hull[-1]] <= EXACT**2:
        reason = "is the smallest that fits exactly"
    elif (sharpest := np.nan_to_num(elbows).max()) >= _CLEAR_ELBOW:
        best = int(np.nanargmax(elbows))
        reason = f"is the elbow: up to it, a number gains {sharpest:.3g} times as much as after it"
        rivals = np.flatnonzero(elbows >= max(math.sqrt(sharpest), 2 * _CLEAR_ELBOW))
        doubts += [f"Rank {table.index[row]} is an elbow too." for row in rivals if row > best]
    else:
        best = int((cells * np.log(losses) + sizes * math.log(cells)).argmin())
        reason = "is best by the Bayesian information criterion"
        if best > 0:
            doubts.append(
                "The error has no clear elbow, so choose by the size that you can afford."
            )
    if best == len(table) - 1 > 0 and losses[best] > EXACT**2:
        doubts.append("It is the largest that was tried, so try larger ones.")
    return table, table.index[best], f"Rank {table.index[best]} {reason}.", doubts
