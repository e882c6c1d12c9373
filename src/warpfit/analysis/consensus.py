"""Consensus NMF: the components that recur across many restarts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from warpfit.analysis.carriers import carriers_of, warn_of_few
from warpfit.analysis.pool import (
    DENSITY_THRESHOLD,
    Pool,
    pooled_components,
    require_room_to_cluster,
    usages_of,
)
from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like, to_numpy
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.nmf.options import (
    as_result,
    beta_of,
    operand_of,
    settings_of,
    source_of,
    warn_unless,
)
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.problem import Problem


@dataclass(eq=False, repr=False, kw_only=True)
class Consensus:
    """The result of `consensus_nmf`, with `x ≈ usages @ components`.

    The components are sorted by their total usage, the most used first. `components` and
    `usages` are torch or CuPy, on the data's device, for such data, and otherwise NumPy.

    Attributes
    ----------
    components : array of shape (n_components, n_features)
        The median of each cluster of components, scaled to length 1.
    usages : array of shape (n_samples, n_components)
        How much of each component each sample uses, in the units of the data.
    stability : ndarray of shape (n_components,)
        The mean silhouette of each component's cluster, from -1 to 1. Near 1, the starts agree
        on it; a low value suggests too many components. It is 1 if there is only one cluster.
    carriers : ndarray of shape (n_components,)
        How many samples carry each component: the fewest that make up half of its squared
        usages. Up to 5, and up to 1 % of the samples, make it doubtful, however stable it is.
    labels : ndarray of shape (n_samples,)
        Each sample's most used component, or -1 if it uses none.
    rel_error : float
        `‖x - usages @ components‖ / ‖x‖` over the observed cells.
    sample_names : ndarray of shape (n_samples,) or None
        The labels of the data's rows, if it had any.
    feature_names : ndarray of shape (n_features,) or None
        The labels of the data's columns, if it had any.

    See Also
    --------
    consensus_nmf : Make one.
    plot.consensus : Draw the usages and the stability.
    save : Write it to a file.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import warpfit as wf
    >>> rates = np.repeat([[40, 1, 1], [1, 1, 20]], 15, axis=0)
    >>> counts = np.random.default_rng(0).poisson(rates)
    >>> table = pd.DataFrame(counts, columns=["CD3E", "ACTB", "MS4A1"])
    >>> result = wf.consensus_nmf(table, 2, n_init=10, random_state=0)
    >>> result.feature_names[result.components.argmax(1)].tolist()
    ['CD3E', 'MS4A1']
    """

    components: Any
    usages: Any
    stability: np.ndarray
    labels: np.ndarray
    rel_error: float
    sample_names: np.ndarray | None
    feature_names: np.ndarray | None

    @property
    def carriers(self) -> np.ndarray:
        return carriers_of(to_numpy(self.usages))

    def __repr__(self) -> str:
        return (
            f"Consensus(n_components={len(self.stability)}, rel_error={self.rel_error:.6g}, "
            f"least stability={self.stability.min():.3f})"
        )


def consensus_nmf(
    x: Any,
    n_components: int,
    *,
    n_init: int = 50,
    beta_loss: str | float = "frobenius",
    tol: float = 1e-4,
    max_iter: int = 1000,
    dtype: Any = None,
    precision: Precision = "highest",
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
    random_state: Any = None,
    progress: bool | None = None,
) -> Consensus:
    """Fit NMF from many random starts, and keep the components that recur.

    One NMF fit depends on its start. Here the components of all fits are scaled to length 1
    and pooled. Outliers are dropped: those whose mean distance to their nearest `0.3 * n_init`
    neighbours is over 0.5. The rest are clustered by k-means, and each cluster's median becomes
    a component. The usages are then fitted to those components.

    Parameters
    ----------
    x : array or sparse matrix of shape (n_samples, n_features)
        Non-negative data from NumPy, SciPy, pandas, xarray, AnnData, torch or CuPy. NaN and
        the masked cells of a `numpy.ma` array are missing. The absent cells of a sparse matrix
        are zeros. It may be a memory map or an HDF5 data set, but cannot be sharded.
    n_components : int
        The number of components of each fit, and of the result.
    n_init : int, default=50
        The number of random starts; at least 2. They are fitted side by side.
    beta_loss : {"frobenius", "kullback-leibler", "itakura-saito"} or float, default="frobenius"
        The β-divergence to minimise, by name or as β itself; the names stand for 2, 1 and 0.
        With a β of 0 or less, the data may have no zeros.
        The Frobenius loss is fitted by coordinate descent (the solver "cd" of `NMF`), and the
        others by multiplicative updates ("mu").
    tol : float, default=1e-4
        The stopping tolerance of each fit. Coordinate descent stops when the projected
        gradient is `0.3 * tol` of the first. Multiplicative updates stop when ten iterations
        lower the error by at most `tol` times the first error. With 0, all `max_iter` run.
    max_iter : int, default=1000
        The most iterations of each fit.
    dtype : {"float32", "float64"}, default=None
        The type of the arithmetic and of the result. None takes float64 for float64 data and
        for integers beyond 65,536, and otherwise float32. That is about twice as fast on a CPU
        or a data-centre GPU, and gains far more on an RTX card.
    precision : {"highest", "high", "fast"}, default="highest"
        The accuracy of float32 products on a GPU. "highest" is that of float32, and "high" is
        the same here. "fast" rounds products to about 1e-3, so the error stalls near that.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other input
        goes to the GPU if there is one, unless a CPU core would finish in the two seconds or
        so that it takes to start the GPU.
    max_memory : int or str, default=None
        The most memory to allocate: bytes, or a string such as "4GB". None goes by what the
        device has free. Data that does not fit is streamed, and starts that do not fit
        together run in groups. The usages of streamed data are beside it, on the host.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Decides the starts and the clustering. One seed gives the same starts on every device.
    progress : bool, default=None
        Whether to show a progress bar. None shows one after two seconds, at a terminal or in a
        notebook.

    Returns
    -------
    result : Consensus
        The components, the usages, each component's stability and each sample's label.

    Warns
    -----
    ConvergenceWarning
        If more than half of the starts reach `max_iter`, and `tol` is above 0.
    UserWarning
        If almost no component recurs: lower `n_components`, or raise `n_init`. Also if only
        a few samples carry a component, or if a sample or a feature has no observed cell.

    See Also
    --------
    Consensus : The result.
    NMF : One fit, as a scikit-learn estimator.
    gene_programs : The whole analysis of single-cell counts.
    gene_modules : The features that stand out in each component.
    plot.consensus : Draw the usages and the stability.

    Notes
    -----
    The clustering holds `(n_components * n_init) ** 2` distances. Memory grows with the number
    of samples, never with its square.

    References
    ----------
    Kotliar, D. et al. (2019). Identifying gene expression programs of cell-type identity and
    cellular activity with single-cell RNA-Seq. eLife 8, e43803.
    https://doi.org/10.7554/eLife.43803

    Examples
    --------
    Three groups of 20 cells each express ten genes of their own:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rates = 1 + 20 * np.kron(np.eye(3), np.ones((20, 10)))
    >>> counts = np.random.default_rng(0).poisson(rates)
    >>> result = wf.consensus_nmf(counts, 3, n_init=10, random_state=0)
    >>> result.stability.round(1)
    array([1., 1., 1.])
    >>> np.bincount(result.labels)
    array([20, 20, 20])
    """
    rank = checks.at_least(n_components, "n_components", 1)
    n_init, rng = checks.starts(n_init, 2), legacy_generator(random_state)
    settings = settings_of("cd" if beta_of(beta_loss) == 2 else "mu", beta_loss, tol, max_iter)
    source = source_of(x, "x")
    if source.shards.mode is not None:
        raise ValueError("a consensus cannot take sharded data. Use one process, which streams it")
    require_room_to_cluster(rank, n_init)
    chosen = source.device_for(device, rank, n_init * settings.likely_sweeps)
    placement = source.placement(dtype, chosen, precision, max_memory)
    with working_on(chosen):
        operand = operand_of(source, placement, rank, settings, rank * n_init)
        warn_of_unseen_slices(operand, source, [0, 1])
        problem = Problem(operand, settings)
        pooled, converged = pooled_components(problem, {rank: rng}, n_init, Driver(progress))
        warn_unless(2 * converged >= n_init, settings)
        _, components, stability = Pool(pooled[rank], operand.budget).clusters(
            DENSITY_THRESHOLD, rng
        )

        usages, rel_error = usages_of(operand, settings, components, progress)
        order = usages.sum(1).argsort(descending=True, stable=True)
        usages = as_result(usages[order].T, operand.dtype)
        result = Consensus(
            components=like(components[order.to(components.device)].to(operand.dtype), x),
            usages=like(usages, x),
            stability=stability[order.numpy(force=True)],
            labels=usages.argmax(1).where(usages.any(1), -1).numpy(force=True),
            rel_error=rel_error,
            sample_names=source.labels[0],
            feature_names=source.labels[1],
        )
    warn_of_few(result.carriers, len(usages), "component", "sample")
    return result
