"""The genes that stand out in each component."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from warpfit.analysis.modes import modes_of
from warpfit.data.inputs import checks
from warpfit.data.inputs.labels import mode_of

_NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal
# Where most loadings are equal, as at zero, the spread is at least this much of the plain one.
_LEAST_SPREAD = 0.1
_LEAST_GENES = 5


def z_scores(loadings: np.ndarray) -> np.ndarray:
    """Robust, by column: a module's own genes do not widen the spread that they are judged by."""
    offsets = loadings.astype(np.float64) - np.median(loadings, 0)
    spread = np.maximum(np.median(abs(offsets), 0) / _NORMAL_MAD, _LEAST_SPREAD * offsets.std(0))
    noise = 100 * np.finfo(loadings.dtype).eps * abs(loadings).max(0)
    return offsets / np.where(spread > noise, spread, np.inf)


def gene_modules(
    model: Any,
    *,
    mode: int | str,
    genes: Sequence[Any] | None = None,
    threshold: float | None = None,
) -> pd.DataFrame:
    """The genes that stand out in each component, the strongest first. See docs/genes.md.

    Args:
        model: from `cp`, `tucker` or `consensus_nmf`, or a fitted `NMF`.
        mode: the number or the name of the genes' mode.
        genes: their names, if the model has no labels.
        threshold: the least |z_score|. By default it is √(2 ln genes), which noise seldom reaches,
            but a component's five strongest genes are always listed.

    Returns:
        A DataFrame with the columns component, gene, loading and z_score.
    """
    modes = {found.number: found for found in modes_of(model)}
    names = getattr(model, "mode_names", ("sample", "feature"))
    if (number := mode_of(mode, names, "mode")) not in modes:
        raise ValueError(f"the model has no factor for mode {number}, only for {[*modes]}")
    loadings = modes[number].loadings
    labels = modes[number].entries if genes is None else np.asarray(genes)
    if labels.shape != (len(loadings),):
        raise ValueError(
            f"genes must have {len(loadings)} names for mode {number}, not {labels.size}"
        )
    z = z_scores(loadings)
    if threshold is None:
        strongest = np.sort(abs(z), 0)[-min(_LEAST_GENES, len(z))]
        listed = (abs(z) >= np.minimum(math.sqrt(2 * math.log(len(z))), strongest)) & (z != 0)
    else:
        listed = abs(z) >= checks.non_negative(threshold, "threshold")
    gene, component = np.nonzero(listed)
    order = np.lexsort([-abs(z[gene, component]), component])
    places = gene[order], component[order]
    return pd.DataFrame(
        {
            "component": places[1],
            "gene": labels[places[0]],
            "loading": loadings[places],
            "z_score": z[places],
        }
    )
