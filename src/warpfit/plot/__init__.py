"""Figures of fitted models.

- `factors` draws the components of a CP, Tucker or NMF model, or of a consensus.
- `core` draws the core of a Tucker model.
- `outliers` draws each slice's leverage and residual, and `residuals` one slice with its model.
- `split_half` draws the models of two halves of the data over each other.
- `convergence` draws the error of a CP or Tucker fit after each sweep.
- `rank_choice` draws the evidence behind a recommendation of `select_rank` or `gene_programs`.
- `consensus` draws how well the starts of `consensus_nmf` or `gene_programs` agree.
- `usages` draws the usages of gene programmes by groups of cells.
- `u_matrix` draws the distances between neighbouring units of a `SOM`.

Each returns a `matplotlib.figure.Figure`, whose colours suit colour-blind readers. It is not made
through pyplot, so it needs no display, and `pyplot.show` does not show it. Write it with
`figure.savefig(path)`, and change it through `figure.axes`. To draw in a figure of your own, give
`ax`.
"""

from warpfit.plot._core import core
from warpfit.plot._diagnostics import consensus, convergence, rank_choice
from warpfit.plot._factors import factors
from warpfit.plot._programs import usages
from warpfit.plot._slices import outliers, residuals
from warpfit.plot._split_half import split_half
from warpfit.plot._u_matrix import u_matrix

__all__ = [
    "consensus",
    "convergence",
    "core",
    "factors",
    "outliers",
    "rank_choice",
    "residuals",
    "split_half",
    "u_matrix",
    "usages",
]
