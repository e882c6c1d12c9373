"""Figures of gene programmes."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from warpfit.analysis.programs.result import GenePrograms
from warpfit.analysis.programs.starts import STABLE, pool_of
from warpfit.plot._canvas import BLUE, RED, Canvas, text_of, whole_numbers

_MOST_GROUPS = 60
_MOST_WRITTEN = 240  # squares of the heat map that have their number in them
_MARKERS = 3


def draw_choice(result: GenePrograms, ax: Any) -> Figure:
    canvas, table = Canvas(ax, (8, 3.4), 2), result.table
    doubtful = table[table["doubtful"] > 0]
    panels = canvas.panels(2)
    for axes, name in zip(panels, ("stability", "error"), strict=True):
        axes.plot(table[name], "o-", color=BLUE)
        axes.plot(
            doubtful[name], "o", color=BLUE, mfc="white", label="a programme rests on a few cells"
        )
        axes.axvline(result.recommended, color=RED, alpha=0.3, linewidth=8, zorder=0)
        axes.set(xlabel="k, the number of programmes")
        whole_numbers(axes.xaxis)
    panels[0].axhline(STABLE, color="0.6", linestyle=":")
    panels[0].set_ylabel("stability across starts")
    panels[1].set_ylabel("relative error")
    if len(doubtful):
        panels[1].legend(frameon=False, fontsize="small", loc="upper right")
    return canvas.finished(f"k = {result.recommended} is recommended")


def _alike_together(distances: np.ndarray, members: np.ndarray) -> np.ndarray:
    if len(members) < 3:
        return members
    within = squareform(distances[np.ix_(members, members)], checks=False)
    return members[leaves_list(linkage(within, "average"))]


def draw_clusters(result: GenePrograms, ax: Any) -> Figure:
    pool, count = pool_of(result._starts.components[result.n_components]), result.n_components
    groups = [np.flatnonzero(result._labels == label) for label in (*range(count), -1)]
    order = np.concatenate([_alike_together(pool.distances, members) for members in groups])
    sizes = np.array([*map(len, groups)])
    names = np.array([*map(str, range(count)), "dropped"])[sizes > 0]
    middles = (sizes.cumsum() - sizes / 2 - 0.5)[sizes > 0]

    canvas = Canvas(ax, (10, 5.4), 2)
    heat, spread = canvas.panels(2, width_ratios=[5, 3])
    image = heat.imshow(pool.distances[np.ix_(order, order)], "viridis", vmin=0, vmax=2**0.5)
    heat.set_xticks(middles, np.where(names == "dropped", "", names), fontsize="small")
    heat.set_yticks(middles, names, fontsize="small")
    heat.set(xlabel="components of all starts, by programme")
    canvas.figure.colorbar(image, ax=heat, label="distance", shrink=0.8)
    spread.hist(pool.isolation, 40, range=(0, max(pool.isolation.max(initial=0), 0.6)), color=BLUE)
    spread.axvline(min(result.density_threshold, 2**0.5), color=RED, linestyle="--")
    spread.set(xlabel="mean distance to the nearest neighbours", ylabel="components")
    spread.set_title(f"density threshold {result.density_threshold:g}", fontsize="medium")
    dropped = f"{sizes[-1]} of {sizes.sum()} components are dropped"
    return canvas.finished(f"Consensus of {count} programmes: {dropped}")


def _with_none(groups: pd.Categorical) -> pd.Categorical:
    return groups.set_categories([*dict.fromkeys([*groups.categories, "none"])]).fillna("none")


def groups_of(groups: Any, cells: pd.Index) -> pd.Categorical:
    """A group for each of the `cells`. One with none is in the group "none"."""
    is_named = isinstance(groups, pd.Series) and not isinstance(groups.index, pd.RangeIndex)
    if is_named and not isinstance(cells, pd.RangeIndex) and not groups.index.equals(cells):
        if not (groups.index.is_unique and cells.isin(groups.index).any()):
            raise ValueError("groups must have the cells' names as its index, each once")
        groups = groups.reindex(cells)
    if np.ndim(groups) != 1 or len(groups) != len(cells):
        raise ValueError(f"groups must have a value for each of the {len(cells)} cells")
    found = pd.Categorical(groups).remove_unused_categories()
    if len(found.categories) > _MOST_GROUPS:
        raise ValueError(
            f"the cells are in {len(found.categories)} groups, but a figure shows at most "
            f"{_MOST_GROUPS}. Use a coarser column, or bin its numbers"
        )
    return _with_none(found)


def usages(result: GenePrograms, groups: Any = None, *, ax: Any = None) -> Figure:
    """Draw the mean usage of each gene programme in each group of cells.

    Each programme is labelled with its three top genes, and each group with its number of cells.

    Parameters
    ----------
    result : GenePrograms
        The result of `gene_programs`.
    groups : pandas.Series or sequence of shape (n_cells,), default=None
        Each cell's group, such as `adata.obs["cell_type"]`; at most 60 groups. A Series is matched
        by the cells' names. None groups the cells by their most used programme.
    ax : matplotlib Axes, Figure or SubFigure, default=None
        Where to draw. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        Its axes are the heat map and the colour bar. Write it with `savefig`.

    See Also
    --------
    consensus : Draw how well the starts agree on the programmes.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> counts = np.random.default_rng(0).poisson(1 + 9 * np.kron(np.eye(2), np.ones((30, 10))))
    >>> result = wf.gene_programs(counts, 2, n_init=10, random_state=0)
    >>> figure = wf.plot.usages(result, ["T"] * 30 + ["B"] * 30)
    >>> [label.get_text() for label in figure.axes[0].get_xticklabels()]
    ['B (30)', 'T (30)']
    >>> figure.savefig("usages.png")
    """
    if not isinstance(result, GenePrograms):
        raise TypeError(f"result must come from gene_programs, not be a {type(result).__name__}")
    shares, title = result.usages, getattr(groups, "name", None) or "group"
    if groups is None:
        main = np.where(shares.any(axis=1), shares.to_numpy().argmax(1), -1)
        title, found = (
            "main programme",
            _with_none(pd.Categorical.from_codes(main, range(result.n_components))),
        )
    else:
        found = groups_of(groups, shares.index)
    grouped = shares.groupby(found, observed=True)
    means, tops = grouped.mean().T, result.top_genes(_MARKERS)
    rows = [f"{n}: {text_of(', '.join(map(str, tops[name])))}" for n, name in enumerate(tops)]
    columns = [f"{text_of(name)} ({size:,})" for name, size in grouped.size().items()]

    size = 4.6 + 0.55 * max(len(columns), 3), 1.9 + 0.32 * len(rows)
    canvas = Canvas(ax, (min(size[0], 20), min(size[1], 20)), 1)
    (axes,), peak = canvas.panels(1), means.to_numpy().max()
    image = axes.imshow(means, "Blues", aspect="auto", vmin=0, vmax=peak)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right")
    axes.set_xlabel(f"{text_of(title)} (cells)")
    for (row, column), mean in np.ndenumerate(means) if means.size <= _MOST_WRITTEN else ():
        colour = "white" if mean > 0.6 * peak else "black"
        axes.text(column, row, f"{mean:.2f}", ha="center", va="center", color=colour, size="small")
    canvas.figure.colorbar(image, ax=axes, label="mean usage")
    return canvas.finished()
