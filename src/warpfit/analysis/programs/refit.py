"""From components of the chosen genes to usages, and to scores and spectra of all genes."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from warpfit.analysis.programs.counts import Counts
from warpfit.analysis.programs.selection import Statistics, tpm_factors
from warpfit.solvers.loadings import solve_rows

_NOISE = float(np.finfo(float).eps)
_SETTLED = 1e-14
_CELLS_AT_ONCE = 1 << 15

Map = Callable[[Callable[[slice, Any], np.ndarray]], Iterator[np.ndarray]]  # as `Counts.map`


def _nonnegative_rows(gram: np.ndarray, targets: np.ndarray) -> np.ndarray:
    normal, wanted = torch.from_numpy(gram)[None], torch.from_numpy(targets)
    return np.where(targets > 0, solve_rows(normal, wanted, True, _NOISE, _SETTLED).numpy(), 0)


def shares_of(values: np.ndarray) -> np.ndarray:
    """Each row over its sum, or zeros."""
    return values / values.sum(1, keepdims=True).clip(min=1e-300)


def _fitted_to_genes(
    each: Map, places: np.ndarray, std: np.ndarray, components: np.ndarray
) -> np.ndarray:
    """The non-negative fit of `components` to the genes at `places`, each over its `std`."""
    weights, gram = (components / std).T.copy(), components @ components.T
    targets = np.concatenate([*each(lambda _, block: block[:, places] @ weights)])
    parts = np.array_split(targets, len(targets) // _CELLS_AT_ONCE + 1)
    return np.concatenate([_nonnegative_rows(gram, part) for part in parts])


def shares_from(
    spectra: np.ndarray, each: Map, places: np.ndarray, tpm_std: np.ndarray
) -> np.ndarray:
    """A cell's total only scales its usages, so its shares need no TPM."""
    return shares_of(_fitted_to_genes(each, places, tpm_std, spectra.T / tpm_std))


class Refit(NamedTuple):
    order: np.ndarray  # of the components: the most used first, as in all that follows
    unscaled: np.ndarray  # (cells, programmes): the usages of the components themselves
    usages: np.ndarray  # (cells, programmes), as shares
    scores: np.ndarray  # (genes, programmes)
    spectra: np.ndarray  # (genes, programmes)


def refit(
    counts: Counts, statistics: Statistics, places: np.ndarray, components: np.ndarray
) -> Refit:
    """In three passes over the counts."""
    count_std = statistics.count_std[places]
    unscaled = _fitted_to_genes(counts.map, places, count_std, shares_of(components))
    shares = shares_of(unscaled)

    def products(rows: slice, block: Any) -> np.ndarray:
        if not np.allclose(block.sum(1), statistics.totals[rows], rtol=1e-9, atol=0):
            raise ValueError(
                "the counts are not those that were fitted: they may have been normalised since. "
                "Give select the raw counts"
            )
        both = np.hstack([shares[rows], unscaled[rows]])
        return block.T @ (both * tpm_factors(statistics.totals[rows, None]))

    with_shares, with_unscaled = np.hsplit(reduce(np.add, counts.map(products)), 2)
    spectra = _nonnegative_rows(shares.T @ shares, with_shares)
    std = np.where(statistics.tpm_std > 0, statistics.tpm_std, np.inf)
    of_z_scores = (with_unscaled - np.outer(statistics.tpm_mean, unscaled.sum(0))) / std[:, None]
    scores = of_z_scores @ np.linalg.pinv(unscaled.T @ unscaled, hermitian=True)
    usages = shares_from(spectra[places], counts.map, places, std[places])
    order = np.argsort(-usages.sum(0), kind="stable")
    return Refit(order, *(table[:, order] for table in (unscaled, usages, scores, spectra)))
