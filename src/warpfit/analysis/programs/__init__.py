"""`gene_programs`: from raw single-cell counts to programmes of genes, by consensus NMF."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from warpfit.analysis.carriers import carriers_of, rest_on_few
from warpfit.analysis.pool import Pool, pooled_components, require_room_to_cluster, usages_of
from warpfit.analysis.programs import selection
from warpfit.analysis.programs.counts import Counts
from warpfit.analysis.programs.result import GenePrograms, consensus_of
from warpfit.analysis.programs.scaled import scaled_matrix
from warpfit.analysis.programs.starts import Starts, clusters_of
from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import home_of
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.inputs.shards import Replicated
from warpfit.data.inputs.work import sweep_work
from warpfit.data.operands.protocols import NmfOperand
from warpfit.data.operands.stream import spare_memory
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.nmf.options import operand_of, settings_of, warn_unless
from warpfit.runtime.device import choose_device, is_gpu
from warpfit.runtime.group import ALONE
from warpfit.runtime.memory import parse_budget, working_on
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.problem import Problem, Settings

_MOST_COPIED = 1 << 26  # entries of the counts that a result keeps for itself


def _row_of(operand: NmfOperand, settings: Settings, components: Tensor) -> dict[str, Any]:
    """Of `GenePrograms.table`."""
    clusters = clusters_of(Pool(components, operand.budget))
    usages, error = usages_of(operand, settings, clusters.medians, False)
    doubtful = rest_on_few(carriers_of(usages.T.numpy(force=True)), operand.shape[0])
    return {"stability": clusters.silhouette, "error": error, "doubtful": int(doubtful.sum())}


def _fit_starts(
    operand: NmfOperand,
    settings: Settings,
    ranks: list[int],
    n_init: int,
    seed: int,
    progress: bool | None,
) -> tuple[dict[int, np.ndarray], pd.DataFrame]:
    rngs = {k: np.random.RandomState([seed, k]) for k in ranks}  # the same starts in any range
    driver = Driver(progress, group=operand.shards.group)
    pooled, converged = pooled_components(Problem(operand, settings), rngs, n_init, driver)
    warn_unless(2 * converged >= n_init * len(ranks), settings)
    pooled = {rank: components.float() for rank, components in pooled.items()}
    rows = [_row_of(operand, settings, components) for components in pooled.values()]
    table = pd.DataFrame(rows, pd.Index(ranks, name="k"))
    return {rank: components.numpy() for rank, components in pooled.items()}, table


def gene_programs(
    counts: Any,
    n_components: Any,
    *,
    n_top_genes: int = 2000,
    genes: Any = None,
    layer: str | None = None,
    n_init: int = 100,
    density_threshold: float = 0.5,
    tol: float = 1e-4,
    max_iter: int = 1000,
    dtype: Any = "float32",
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
    random_state: Any = None,
    progress: bool | None = None,
) -> GenePrograms:
    """Find programmes of genes in raw single-cell counts, by consensus NMF as cNMF does it.

    It takes the most overdispersed genes, and divides their counts by their standard deviations.
    For each number of programmes, k, it fits NMF from many starts, and clusters the components.
    The clusters' medians give each cell's usages, and those give a score for every gene.

    Parameters
    ----------
    counts : AnnData, DataFrame, array or sparse matrix of shape (n_cells, n_genes)
        Raw counts: not normalised, logged or scaled. `read` gives an AnnData for 10x's files. An
        AnnData's `raw` serves too. A backed one is read a block of cells at a time, but a view of
        it is read whole.
    n_components : int or sequence of int
        The k to fit, such as 10 or `range(5, 16)`. Of several, the result is for the recommended
        one, and its `select` gives any other.
    n_top_genes : int, default=2000
        How many genes to fit: those whose Fano factor is furthest above that expected at their
        mean. If fewer genes vary, all of those are fitted.
    genes : sequence, default=None
        The genes to fit in place of those: their names, or a boolean for each gene.
    layer : str, default=None
        The layer of an AnnData that has the raw counts. None takes its X.
    n_init : int, default=100
        The number of random starts for each k; at least 2.
    density_threshold : float, default=0.5
        A start's component is dropped if its mean distance to its `0.3 * n_init` nearest
        neighbours is above this. Components have length 1, so 2 keeps them all.
    tol : float, default=1e-4
        Each fit stops when its projected gradient is `0.3 * tol` of the first.
    max_iter : int, default=1000
        The most iterations of each fit.
    dtype : {"float32", "float64"}, default="float32"
        The type of NMF's arithmetic. The results are float64.
    device : str or torch.device, default="auto"
        Where NMF runs: "cpu", "cuda" or "cuda:N". "auto" is the GPU if there is one, unless the
        job is small. The other steps run on the CPU.
    max_memory : int or str, default=None
        The most memory for NMF to allocate on the device: bytes, or a string such as "4GB".
        None goes by what is free. Counts that do not fit are streamed, and starts that do not
        fit together run in groups.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Decides the starts. One seed gives a k the same starts in any range, and on every device.
    progress : bool, default=None
        Whether to show a progress bar. None shows one after two seconds, at a terminal or in a
        notebook.

    Returns
    -------
    result : GenePrograms
        The usages, scores and spectra, the evidence for each k, and all the starts.

    Raises
    ------
    ValueError
        If the counts are negative, or seem to be logged or scaled.

    Warns
    -----
    UserWarning
        If only a few cells carry a programme; if cells have no counts, which are left out; if
        gene names repeat; if the counts have fractions; or if some of `genes` cannot be used.
    ConvergenceWarning
        If more than half of the starts reach `max_iter`.

    See Also
    --------
    GenePrograms : The result.
    consensus_nmf : The consensus alone, for any non-negative data.

    References
    ----------
    Kotliar, D. et al. (2019). Identifying gene expression programs of cell-type identity and
    cellular activity with single-cell RNA-Seq. eLife 8, e43803.
    https://doi.org/10.7554/eLife.43803

    Examples
    --------
    Three types of cell each express ten genes of their own:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rates = 1 + 9 * np.kron(np.eye(3), np.ones((40, 10)))
    >>> counts = np.random.default_rng(0).poisson(rates)
    >>> result = wf.gene_programs(counts, range(2, 6), n_init=20, random_state=0)
    >>> result.n_components
    3
    >>> result.usages.idxmax(axis=1).value_counts().tolist()
    [40, 40, 40]
    """
    if isinstance(n_components, Integral):
        n_components = [checks.at_least(n_components, "n_components", 1)]
    ranks, n_init = checks.ranks(n_components, "n_components"), checks.starts(n_init, 2)
    threshold = checks.positive(density_threshold, "density_threshold")
    n_top_genes = checks.at_least(n_top_genes, "n_top_genes", 1)
    settings, budget = settings_of("cd", 2, tol, max_iter), parse_budget(max_memory)
    kind = checks.solver_dtype(np.zeros(0, np.float32), dtype)
    counts, group = counts if isinstance(counts, Replicated) else (counts, ALONE)
    seed = group.broadcast(int(legacy_generator(random_state).randint(2**31)))
    if device != "auto":
        choose_device(device)  # a wrong one is refused before the counts are read
    require_room_to_cluster(ranks[-1], n_init)

    data = Counts.of(counts, layer)
    statistics, places = selection.chosen_genes(data, genes, n_top_genes)
    shape = int(np.count_nonzero(statistics.totals)), len(places)
    if max(ranks[-1], group.size) > shape[0] or ranks[-1] > shape[1]:
        raise ValueError(
            f"{shape[0]} cells and {shape[1]} genes to fit are too few for n_components={ranks[-1]}"
        )
    if is_copy := data.entries <= _MOST_COPIED:  # since scanpy normalises in place
        data = data.copied()

    sweeps = len(ranks) * n_init * settings.likely_sweeps
    entries = data.entries * len(places) // len(data.genes)
    work = sweeps * sweep_work(shape, entries, ranks[len(ranks) // 2])
    chosen = choose_device(device, home_of(counts), work)
    with working_on(chosen):
        room = spare_memory(torch.device("cpu"), None if is_gpu(chosen) else budget) // 4
        scaled = scaled_matrix(data, statistics, places, f"f{kind.itemsize}", group, room)
        source = CheckedInput(scaled, None, "counts", signed=False)
        placement = Placement(kind, chosen, "highest", budget)
        operand = operand_of(source, placement, ranks[-1], settings, sum(ranks) * n_init)
        del scaled, source
        components, table = _fit_starts(operand, settings, ranks, n_init, seed, progress)
        del operand
    starts = Starts(components, table, data.cells, data.symbols, places, statistics, data, is_copy)
    return consensus_of(starts, starts.recommendation()[0], threshold)
