"""`GenePrograms`: one consensus of the starts, and the way to others."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from warpfit.analysis.carriers import carriers_of, warn_of_few
from warpfit.analysis.programs import annotation
from warpfit.analysis.programs.counts import Counts, examples
from warpfit.analysis.programs.refit import refit, shares_from
from warpfit.analysis.programs.starts import Starts, clusters_of, pool_of
from warpfit.data.inputs import checks
from warpfit.data.inputs.wrappers import is_instance
from warpfit.runtime.warning import warn


def program_names(count: int) -> pd.Index:
    return pd.Index([f"program_{number}" for number in range(count)])


def _warn_of_unused(usages: pd.DataFrame) -> None:
    if len(empty := usages.index[~usages.to_numpy().any(1)]):
        warn(
            f"{len(empty)} cells have no counts of the programmes' genes, so their usages are 0: "
            f"{examples(empty)}"
        )


@dataclass(eq=False, repr=False, kw_only=True)
class GenePrograms:
    """The result of `gene_programs`: programmes of genes, and how much each cell uses them.

    The programmes are named "program_0", "program_1" and so on, with the most used first. Cells
    and genes have the data's names, or else their positions.

    Attributes
    ----------
    n_components : int
        The number of programmes, k.
    usages : pandas.DataFrame of shape (n_cells, n_components)
        Each cell's shares of the programmes. They sum to 1, unless the cell has no counts.
    scores : pandas.DataFrame of shape (n_genes, n_components)
        For all genes: by how many standard deviations a gene's TPM (transcripts per million)
        rises with a unit of a programme's usage. The highest mark the programme.
    spectra : pandas.DataFrame of shape (n_genes, n_components)
        For all genes: the TPM in a cell that uses only that programme.
    stability : pandas.Series of shape (n_components,)
        The mean silhouette of each programme's cluster, once outliers are dropped. Near 1, the
        starts agree on it.
    carriers : pandas.Series of shape (n_components,)
        How many cells carry each programme: the fewest that make up half of its squared usages,
        before those are made shares. Up to 5, and up to 1 % of the cells, make it doubtful.
    density_threshold : float
        The distance from its neighbours above which a start's component was dropped.
    table : pandas.DataFrame
        A row for each k that was fitted, from all components with none dropped. `stability` is
        their mean silhouette, `error` the relative error of the scaled counts, and `doubtful`
        the number of programmes that only a few cells carry.
    recommended : int
        The highest k that has a stability of 0.9 or more, has no doubtful programme, and lowers
        the error by more than noise would. If there is none, it is the most stable k.
    reason : str
        Why that k is recommended.
    genes : pandas.Index
        The genes that NMF was fitted to.

    See Also
    --------
    gene_programs : Make one.
    plot.rank_choice : Draw `table`.
    plot.consensus : Draw the clusters of the starts' components.
    plot.usages : Draw the usages by groups of cells.
    save : Write it to a file, with all the starts.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> counts = np.random.default_rng(0).poisson(1 + 9 * np.kron(np.eye(2), np.ones((30, 10))))
    >>> result = wf.gene_programs(counts, 2, n_init=10, random_state=0)
    >>> result.usages.shape, result.scores.shape
    ((60, 2), (20, 2))
    """

    usages: pd.DataFrame
    scores: pd.DataFrame
    spectra: pd.DataFrame
    stability: pd.Series
    carriers: pd.Series
    density_threshold: float
    _labels: np.ndarray  # the programme of each of the starts' components, or -1
    _starts: Starts

    @property
    def n_components(self) -> int:
        return len(self.stability)

    @property
    def table(self) -> pd.DataFrame:
        return self._starts.table

    @property
    def recommended(self) -> int:
        return self._starts.recommendation()[0]

    @property
    def reason(self) -> str:
        return self._starts.recommendation()[1]

    @property
    def genes(self) -> pd.Index:
        return self._starts.genes[self._starts.places]

    def __repr__(self) -> str:
        return (
            f"GenePrograms(n_components={self.n_components}, cells={len(self.usages)}, "
            f"genes={len(self.scores)}, least stability={self.stability.min():.3f})"
        )

    def select(
        self,
        n_components: int | None = None,
        *,
        density_threshold: float | None = None,
        counts: Any = None,
        layer: str | None = None,
    ) -> "GenePrograms":
        """Make another consensus from the same starts. No NMF is fitted again.

        Parameters
        ----------
        n_components : int, default=None
            One of the k in `table`. None keeps this result's.
        density_threshold : float, default=None
            As in `gene_programs`. None keeps this result's.
        counts : AnnData, DataFrame, array or sparse matrix, default=None
            The raw counts that were fitted. A result keeps its own copy of up to 67 million
            entries, in its file too. It refers to larger counts, so give those again if they
            have changed since, or if the result was loaded.
        layer : str, default=None
            The layer of `counts` to take in place of its X.

        Returns
        -------
        result : GenePrograms
            A new result. This one stays as it is.

        Examples
        --------
        >>> import numpy as np
        >>> import warpfit as wf
        >>> counts = np.random.default_rng(0).poisson(1 + 9 * np.kron(np.eye(3), np.ones((30, 9))))
        >>> result = wf.gene_programs(counts, [2, 3], n_init=10, random_state=0)
        >>> result.n_components, result.select(2).n_components
        (3, 2)
        """
        starts, rank = self._starts, self.n_components if n_components is None else n_components
        checks.one_of(rank, "n_components", [*starts.components])
        threshold = self.density_threshold if density_threshold is None else density_threshold
        if counts is not None:
            given = Counts.of(counts, layer)
            if not (given.genes.equals(starts.genes) and given.cells.equals(starts.cells)):
                raise ValueError("counts must have the cells and genes that were fitted, in order")
            if not starts.owns_counts:
                starts = replace(starts, counts=given)
        return consensus_of(starts, rank, checks.positive(threshold, "density_threshold"))

    def top_genes(self, n: int = 20) -> pd.DataFrame:
        """List the genes with the highest scores in each programme.

        Parameters
        ----------
        n : int, default=20
            How many genes to list for each.

        Returns
        -------
        genes : pandas.DataFrame of shape (n, n_components)
            Their names, with the highest score first.

        Examples
        --------
        >>> import numpy as np
        >>> import pandas as pd
        >>> import warpfit as wf
        >>> rates = np.repeat([[40, 9, 1], [1, 9, 20]], [40, 20], axis=0)
        >>> counts = np.random.default_rng(0).poisson(rates)
        >>> table = pd.DataFrame(counts, columns=["CD3E", "ACTB", "MS4A1"])
        >>> wf.gene_programs(table, 2, n_init=10, random_state=0).top_genes(1)
          program_0 program_1
        0      CD3E     MS4A1
        """
        best = np.argsort(-self.scores.to_numpy(), 0, kind="stable")[: checks.at_least(n, "n", 1)]
        return pd.DataFrame(self.scores.index.to_numpy()[best], columns=self.scores.columns)

    def transform(self, new: Any, *, layer: str | None = None) -> pd.DataFrame:
        """Find the usages of new cells.

        Parameters
        ----------
        new : AnnData, DataFrame, array or sparse matrix of shape (n_new_cells, n_new_genes)
            Raw counts. Genes are matched by name, in any order, and at least half of `genes`
            must be there. With no names on either side, it must have the fitted columns.
        layer : str, default=None
            The layer of an AnnData to take in place of its X.

        Returns
        -------
        usages : pandas.DataFrame of shape (n_new_cells, n_components)
            Each cell's shares of the programmes.

        Warns
        -----
        UserWarning
            If some of `genes` are absent. They are left out of the fit, not taken for zeros.

        Examples
        --------
        >>> import numpy as np
        >>> import pandas as pd
        >>> import warpfit as wf
        >>> rates = np.repeat([[40, 9, 0], [0, 9, 20]], [40, 20], axis=0)
        >>> counts = np.random.default_rng(0).poisson(rates)
        >>> table = pd.DataFrame(counts, columns=["CD3E", "ACTB", "MS4A1"])
        >>> result = wf.gene_programs(table, 2, n_init=10, random_state=0)
        >>> new = pd.DataFrame({"MS4A1": [40], "ACTB": [18], "CD3E": [0]}, ["B cell"])
        >>> result.transform(new).round(1)
                program_0  program_1
        B cell        0.0        1.0
        """
        counts, starts = Counts.of(new, layer, "new"), self._starts
        places = starts.places_in(counts)
        fitted = starts.places[places >= 0]
        spectra, std = self.spectra.to_numpy()[fitted], starts.statistics.tpm_std[fitted]
        shares = shares_from(spectra, counts.checked_map, places[places >= 0], std)
        _warn_of_unused(usages := pd.DataFrame(shares, counts.cells, self.usages.columns))
        return usages

    def annotate(self, adata: Any, *, key_added: str = "program") -> None:
        """Write the programmes into an AnnData, as scanpy's tools do.

        Cells and genes are matched by name, so `adata` may be normalised, filtered or in another
        order. Those that were not fitted get NaN, as do genes of one name if only some of them are
        left. An earlier annotation of this key is replaced.

        Parameters
        ----------
        adata : AnnData
            It is changed in place.
        key_added : str, default="program"
            What stands for "program" in the names in Notes.

        Notes
        -----
        | Place | Content |
        |---|---|
        | `obs["program_0"]`, … | each programme's usage, to colour a plot by |
        | `obs["program"]` | each cell's most used programme, as a category |
        | `obsm["X_program"]` | the usages |
        | `varm["program_scores"]`, `varm["program_spectra"]` | the scores and the spectra |
        | `var["program_gene"]` | whether NMF was fitted to the gene |
        | `uns["program"]` | k, the threshold, `stability`, `carriers` and `table` |

        Examples
        --------
        >>> import anndata
        >>> import numpy as np
        >>> import warpfit as wf
        >>> rates = 1 + 9 * np.kron(np.eye(2), np.ones((30, 10)))
        >>> adata = anndata.AnnData(np.random.default_rng(0).poisson(rates))
        >>> wf.gene_programs(adata, 2, n_init=10, random_state=0).annotate(adata)
        >>> adata.obs["program"].value_counts().tolist()
        [30, 30]
        """
        if not is_instance(adata, "anndata", "AnnData"):
            raise TypeError(f"adata must be an AnnData, not {type(adata).__name__}")
        annotation.annotate(self, adata, key_added)


def consensus_of(starts: Starts, rank: int, threshold: float) -> GenePrograms:
    if starts.counts is None:
        raise ValueError(
            "the counts were too large to keep with the result. Give them again, with counts= or "
            "--counts"
        )
    labels, medians, stability = clusters_of(pool_of(starts.components[rank]), threshold)
    found = refit(starts.counts, starts.statistics, starts.places, medians.numpy())
    names = program_names(rank)
    result = GenePrograms(
        usages=pd.DataFrame(found.usages, starts.cells, names),
        scores=pd.DataFrame(found.scores, starts.genes, names),
        spectra=pd.DataFrame(found.spectra, starts.genes, names),
        stability=pd.Series(stability[found.order], names, name="stability"),
        carriers=pd.Series(carriers_of(found.unscaled), names, name="carriers"),
        density_threshold=threshold,
        _labels=np.where(labels < 0, -1, found.order.argsort()[labels]),
        _starts=starts,
    )
    _warn_of_unused(result.usages)
    warn_of_few(result.carriers.to_numpy(), len(starts.cells), "programme", "cell")
    return result
