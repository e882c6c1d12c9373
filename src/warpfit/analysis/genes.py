"""The genes that stand out in each component."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from warpfit.analysis.carriers import rest_on_few, warn_of_few
from warpfit.analysis.modes import modes_of
from warpfit.data.inputs import checks
from warpfit.data.inputs.labels import mode_of

_NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal
# Of the standard deviation. The MAD is zero where most loadings are equal, as in a sparse factor.
_LEAST_SPREAD = 0.1
_LEAST_GENES = 5
_PANEL = 250  # fewer genes than this were probably chosen for what they do


def _robust_z_scores(loadings: np.ndarray) -> np.ndarray:
    """By column. A module's own genes do not widen the spread that they are judged by."""
    offsets = loadings.astype(np.float64) - np.median(loadings, 0)
    spread = np.maximum(np.median(abs(offsets), 0) / _NORMAL_MAD, _LEAST_SPREAD * offsets.std(0))
    noise = 100 * np.finfo(loadings.dtype).eps * abs(loadings).max(0)
    return offsets / np.where(spread > noise, spread, np.inf)


def _upper_fence(z: np.ndarray, normal: float) -> float:
    """For non-negative loadings, whose noise has a longer tail than the `normal` bound allows.

    Most may be near zero, which makes the MAD small. So the fence is also that of the plain
    deviation, and of an exponential tail. A large module would raise both, but leaves a gap.
    """
    ordered = np.sort(z)
    past_gaps = ordered[1:][ordered[1:] > 2 * ordered[:-1].clip(min=normal)]
    fence = max(normal, normal * z.std(), np.quantile(z, 0.75) * math.log2(len(z)))
    return past_gaps.min(initial=fence)


def _standing_out(loadings: np.ndarray, z: np.ndarray) -> np.ndarray:
    is_signed, normal = (loadings < 0).any(), math.sqrt(2 * math.log(len(z)))
    listed = abs(z) >= normal if is_signed else z >= [_upper_fence(c, normal) for c in z.T]
    if is_signed or len(z) < _PANEL:
        listed |= abs(z) >= np.sort(abs(z), 0)[-min(_LEAST_GENES, len(z))]
    return listed & (z != 0)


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
    model : CPModel, TuckerModel, Consensus, GenePrograms, NMF or SemiSupervisedNMF
        A fitted model. The loadings of gene programmes are their scores.
    mode : int or str
        The genes' mode, by number or name. For NMF and a consensus it is 1, or "feature";
        for gene programmes, 1 or "gene".
    genes : sequence, default=None
        The genes' names, one for each entry of the mode. None takes the model's labels, or
        else the positions.
    threshold : float, default=None
        The least |z| for which a gene is listed. None takes one that noise seldom reaches; see
        Notes.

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

    Notes
    -----
    For n genes with signed loadings, the default threshold is √(2 ln n): 4.5 for 20,000. Each
    component's five strongest genes are listed too, since in a chosen panel none may stand out.

    Non-negative noise has a longer tail. So such a loading must also exceed the median by
    √(2 ln n) plain standard deviations, and by log₂ n times the upper quartile's excess. Genes
    above a clear gap in the loadings are listed in any case. The five strongest are added only
    for under 250 genes.

    With the default, a consensus's component that only a few samples carry gets a warning and no
    genes. Its loadings are those samples' own values.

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
    names = getattr(model, "mode_names", None) or (
        modes[0].name if 0 in modes else "sample",
        modes[1].name,
    )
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
        listed = _standing_out(loadings, z)
        if hasattr(model, "carriers") and number == 1:
            carriers, samples = np.asarray(model.carriers), len(modes[0].loadings)
            warn_of_few(carriers, samples, "component", "sample", "No genes are listed for them")
            listed &= ~rest_on_few(carriers, samples)
    else:
        listed = abs(z) >= checks.non_negative(threshold, "threshold")
    gene, component = np.nonzero(listed)
    order = np.lexsort([-abs(z[gene, component]), component])
    gene, component = gene[order], component[order]
    values = {"loading": loadings[gene, component], "z_score": z[gene, component]}
    return pd.DataFrame({"component": component, "gene": labels[gene], **values})
