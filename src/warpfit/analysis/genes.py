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
# Of the standard deviation. The MAD is zero where most loadings are equal, as in a sparse factor.
_LEAST_SPREAD = 0.1
_LEAST_GENES = 5


def _robust_z_scores(loadings: np.ndarray) -> np.ndarray:
    """By column. A module's own genes do not widen the spread that they are judged by."""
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
    """List the genes that stand out in each component of a model.

    Each loading gets a robust z-score: its distance from the component's median, in units of
    the median absolute deviation over 0.6745, but of at least a tenth of the plain standard
    deviation. The genes with a large |z| are the component's module. It works as well for any
    other mode whose entries have names.

    Parameters
    ----------
    model : CPModel, TuckerModel, Consensus, NMF or SemiSupervisedNMF
        A fitted model.
    mode : int or str
        The genes' mode, by number or name. For NMF and a consensus it is 1, or "feature".
    genes : sequence, default=None
        The genes' names, one for each entry of the mode. None takes the model's labels, or
        else the positions.
    threshold : float, default=None
        The least |z| for which a gene is listed. None takes √(2 ln n) for n genes, which noise
        seldom reaches: 4.5 for 20,000. None also lists each component's five strongest genes,
        since in a small chosen panel none may stand out.

    Returns
    -------
    modules : pandas.DataFrame
        A row for each listed gene of each component, with the columns `component`, `gene`,
        `loading` and `z_score`. Within a component, the strongest gene comes first. A sign has
        meaning only beside the component's signs in the other modes.

    See Also
    --------
    cp : With `center` and `n_init`, for individuals × tissues × genes.
    consensus_nmf : For cells × genes.

    References
    ----------
    Liu, X.-Y. et al. (2022). High-performance tensor learning primitives using GPU tensor
    cores. IEEE Transactions on Computers.

    Examples
    --------
    Three of 100 genes vary together across individuals and tissues:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(5, 0.1, (30, 4, 100))
    >>> activity = np.outer(rng.normal(size=30), [1, 2, 0, 1])
    >>> x[:, :, [7, 20, 42]] += activity[:, :, None] * [3, 2, 1]
    >>> model = wf.cp(x, 1, center=2, random_state=0)
    >>> names = [f"G{i}" for i in range(100)]
    >>> wf.gene_modules(model, mode=2, genes=names, threshold=5)["gene"].tolist()
    ['G7', 'G20', 'G42']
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
    z = _robust_z_scores(loadings)
    if threshold is None:
        strongest = np.sort(abs(z), 0)[-min(_LEAST_GENES, len(z))]
        listed = (abs(z) >= np.minimum(math.sqrt(2 * math.log(len(z))), strongest)) & (z != 0)
    else:
        listed = abs(z) >= checks.non_negative(threshold, "threshold")
    gene, component = np.nonzero(listed)
    order = np.lexsort([-abs(z[gene, component]), component])
    gene, component = gene[order], component[order]
    values = {"loading": loadings[gene, component], "z_score": z[gene, component]}
    return pd.DataFrame({"component": component, "gene": labels[gene], **values})
