"""The statistics of the counts, and the genes to fit (Kotliar et al. 2019)."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from warpfit.analysis.programs.counts import Counts, examples
from warpfit.runtime.warning import warn

TPM_TOTAL = 1e6
_HIGHEST_MEANS = 20
_MIDDLE = (0.1, 0.9)
_CONSTANT = 1e-12  # a variance under this share of the mean square is rounding error


class Statistics(NamedTuple):
    """Cells with no counts are left out of the genes' figures."""

    totals: np.ndarray  # of each cell
    count_std: np.ndarray  # of each gene, as are the rest
    tpm_mean: np.ndarray
    tpm_std: np.ndarray


def tpm_factors(totals: np.ndarray) -> np.ndarray:
    return TPM_TOTAL / np.where(totals > 0, totals, np.inf)


def _statistics_of(counts: Counts) -> Statistics:
    totals = np.zeros(len(counts.cells))

    def moments(rows: slice, block: Any) -> np.ndarray:
        totals[rows] = block.sum(1)
        weights = np.stack([np.ones(block.shape[0]), tpm_factors(totals[rows])], 1)
        sums = block.T @ weights
        block.data **= 2
        return np.stack([sums, block.T @ weights**2])

    sums, squares = reduce(np.add, counts.checked_map(moments))
    if (cells := np.count_nonzero(totals)) < 2:
        raise ValueError(f"{counts.name} must have at least 2 cells with counts, but has {cells}")
    variances = squares / cells - (sums / cells) ** 2
    count_std, tpm_std = np.sqrt(variances * (variances > _CONSTANT * squares / cells)).T
    if not (count_std * tpm_std).any():
        raise ValueError(f"no gene of {counts.name} varies in its share of a cell's counts")
    return Statistics(totals, count_std.copy(), sums[:, 1] / cells, tpm_std.copy())


def _varying(statistics: Statistics) -> np.ndarray:
    return (statistics.count_std > 0) & (statistics.tpm_std > 0)


def _overdispersed(statistics: Statistics, count: int) -> np.ndarray:
    """The places of the genes whose Fano factor is furthest above that expected at their mean."""
    places = np.flatnonzero(_varying(statistics))
    mean, std = statistics.tpm_mean[places], statistics.tpm_std[places]
    fano = std**2 / mean

    def is_middling(values: np.ndarray) -> np.ndarray:
        low, high = np.quantile(values, _MIDDLE)
        return (low < values) & (values < high)

    least_variation = (std / mean)[np.argsort(-mean, kind="stable")[:_HIGHEST_MEANS]].min()
    middling = is_middling(mean) & is_middling(fano)
    expected = least_variation**2 * mean + np.median(fano[middling] if middling.any() else fano)
    return np.sort(places[np.argsort(-fano / expected, kind="stable")[:count]])


def _places_of(genes: Any, names: pd.Index) -> np.ndarray:
    """Of the user's genes: names, or a boolean for each gene."""
    if isinstance(genes, str) or not isinstance(genes, Iterable):
        raise TypeError(f"genes must be a list of names, or a boolean for each gene, not {genes!r}")
    wanted = pd.Index([*genes])
    if wanted.inferred_type == "boolean":
        if isinstance(genes, pd.Series) and genes.index.is_unique and names.isin(genes.index).all():
            return np.flatnonzero(genes[names])
        if len(wanted) != len(names):
            raise ValueError(f"genes has {len(wanted)} booleans, but there are {len(names)} genes")
        return np.flatnonzero(wanted)
    absent = wanted.difference(names, sort=False)
    problem = f"{len(absent)} of the {wanted.nunique()} genes given are not in the data"
    if 2 * len(absent) > wanted.nunique():
        raise ValueError(f"{problem}: {examples(absent)}. The data has {examples(names)}")
    if len(absent):
        warn(f"{problem}, and are left out: {examples(absent)}")
    return np.flatnonzero(names.isin(wanted))


def chosen_genes(counts: Counts, genes: Any, count: int) -> tuple[Statistics, np.ndarray]:
    """The places of the user's `genes`, or else of the `count` most overdispersed."""
    places = None if genes is None else _places_of(genes, counts.genes)
    statistics = _statistics_of(counts)
    if places is None:
        return statistics, _overdispersed(statistics, count)
    varies = _varying(statistics)[places]
    if len(constant := counts.genes[places[~varies]]):
        warn(f"{len(constant)} of the genes never vary, and are left out: {examples(constant)}")
    return statistics, places[varies]
