"""Figures of fitted models.

- `factors` draws the components of a CP, Tucker or NMF model, or of a consensus.
- `convergence` draws the error of a CP or Tucker fit after each sweep.
- `rank_choice` draws the evidence behind a recommendation of `select_rank` or `gene_programs`.
- `consensus` draws how well the starts of `consensus_nmf` or `gene_programs` agree.
- `usages` draws the usages of gene programmes by groups of cells.
- `u_matrix` draws the distances between neighbouring units of a `SOM`.

Each returns a `matplotlib.figure.Figure`. It is not made through pyplot, so it needs no display,
and `pyplot.show` does not show it. Write it with `figure.savefig(path)`, and change it through
`figure.axes`.
"""

from warpfit.plot._diagnostics import consensus, convergence, rank_choice
from warpfit.plot._factors import factors
from warpfit.plot._programs import usages
from warpfit.plot._u_matrix import u_matrix

__all__ = ["consensus", "convergence", "factors", "rank_choice", "u_matrix", "usages"]
