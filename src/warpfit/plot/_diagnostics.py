import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from warpfit.analysis.consensus import Consensus
from warpfit.analysis.programs.result import GenePrograms
from warpfit.analysis.rank import RankChoice
from warpfit.analysis.rank.rule import STABLE
from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.model import Decomposition
from warpfit.plot._canvas import BLUE, RED, Canvas, whole_numbers
from warpfit.plot._programs import draw_choice, draw_clusters
from warpfit.solvers.poisson.fit import Poisson

_MOST_SAMPLES = 2000  # a figure has no more pixels across


def _label_axes(axes: Any, xlabel: str, ylabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    whole_numbers(axes.xaxis)


def _log_if_wide(axes: Any, errors: np.ndarray) -> None:
    if errors.size and errors.max() > 10 * errors.min() > 0:
        axes.set_yscale("log")


def convergence(model: Decomposition, *, ax: Any = None) -> Figure:
    """Draw a fit's error after each sweep, and the share of it that each sweep removed.

    A share that is still far above `tol` at the end means that more sweeps would help.

    Parameters
    ----------
    model : CPModel, TuckerModel or Parafac2Model
        A fitted model, whose `history` is drawn. For Poisson CP that is the deviance, after
        every tenth sweep.
    ax : matplotlib Axes, sequence of them, Figure or SubFigure, default=None
        Where to draw. One axes is divided among the panels. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        It has two axes: the error, and the share removed. Write it with `savefig`.

    See Also
    --------
    factors : Draw the components.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.random.default_rng(0).random((10, 10, 10))
    >>> figure = wf.plot.convergence(wf.cp(x, 2, max_iter=20, tol=0, nonnegative=True))
    >>> figure.get_suptitle()
    'Stopped after 20 sweeps'
    >>> figure.savefig("convergence.png")
    """
    if not isinstance(model, Decomposition):
        raise TypeError(f"model must be a CPModel or a TuckerModel, not {type(model).__name__}")
    canvas = Canvas(ax, (8, 2.9), 2)
    (errors, gains), history = canvas.panels(2), model.history
    sweeps = np.arange(1, len(history) + 1)
    if model._figure[0] == "deviance":
        is_measured = (sweeps % Poisson.check_interval == 0) | (sweeps == len(history))
        sweeps, history = sweeps[is_measured], history[is_measured]
    falls = -np.diff(history)
    errors.plot(sweeps, history, color=BLUE, marker="." * (len(history) <= 40))
    _log_if_wide(errors, history)
    if (fell := falls > 0).any():
        gains.semilogy(
            sweeps[1:][fell], (falls / history[:-1].clip(1e-300))[fell], ".-", color=BLUE, ms=3
        )
    _label_axes(errors, "sweep", model._figure[0])
    _label_axes(gains, "sweep", "share of the error removed")
    return canvas.finished(
        f"{'Converged' if model.converged else 'Stopped'} after {model.n_iter} sweeps"
    )


def _draw_hull(choice: RankChoice, ax: Any) -> Figure:
    canvas, table = Canvas(ax, (6, 3.8), 1), choice.table
    (axes,), points = canvas.panels(1), table[["size", "train_error"]].to_numpy()
    axes.plot(*points.T, "o-", color=BLUE, ms=4, linewidth=1)
    best = [*table.index].index(choice.rank)
    axes.plot(*points[best], "o", color=RED, ms=12, mfc="none")
    sharpest = np.argsort(-table["elbow"].fillna(0).to_numpy(), kind="stable")[0]
    for row in {0, sharpest, best, len(table) - 1}:
        label, side = (
            ", ".join(map(str, table.index[row])),
            "right" if row == len(table) - 1 > 0 else "left",
        )
        axes.annotate(
            label,
            points[row],
            (7 * (side == "left"), 7),
            textcoords="offset points",
            ha=side,
            size="small",
        )
    _log_if_wide(axes, points[:, 1])
    axes.margins(y=0.12)
    _label_axes(axes, "numbers in the model", "relative error")
    return canvas.finished(f"Rank {choice.rank} is recommended")


def rank_choice(choice: RankChoice | GenePrograms, *, ax: Any = None) -> Figure:
    """Draw the table of `select_rank` against the rank, with the recommended one marked.

    The panels show the training and held-out errors; the share of the starts that find the
    weakest component, with a dotted line at the 0.75 that counts as stable; and, for CP of three or
    more modes, the core consistency, with negative values drawn at 0. Tucker has one panel, of
    error against size. Gene programmes have the stability and the error.

    Parameters
    ----------
    choice : RankChoice or GenePrograms
        The result of `select_rank` or of `gene_programs`.
    ax : matplotlib Axes, sequence of them, Figure or SubFigure, default=None
        Where to draw. One axes is divided among the panels. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        It has one to three axes. Write it with `savefig`.

    See Also
    --------
    select_rank : Compare ranks.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 10, 2)))
    >>> figure = wf.plot.rank_choice(wf.select_rank(x, [1, 2], n_init=4, random_state=0))
    >>> figure.get_suptitle()
    'Rank 2 is recommended'
    >>> figure.savefig("ranks.png")
    """
    if isinstance(choice, GenePrograms):
        return draw_choice(choice, ax)
    if not isinstance(choice, RankChoice):
        raise TypeError(f"choice must be the result of select_rank, not {type(choice).__name__}")
    table = choice.table
    if "size" in table:
        return _draw_hull(choice, ax)
    has_core = "core_consistency" in table and table["core_consistency"].notna().any()
    canvas = Canvas(ax, (2.9 * (2 + has_core) + 0.4, 2.9), 2 + has_core)
    panels = canvas.panels(2 + has_core)
    panels[0].plot(table["train_error"], "s-", color="0.6", ms=4, label="training")
    panels[0].plot(table["held_out_error"], "o-", color=BLUE, label="held out")
    if "typical_error" in table:
        panels[0].plot(table["typical_error"], "^-", color=RED, label="held out, typical sample")
    _log_if_wide(panels[0], table[["train_error", "held_out_error"]].to_numpy())
    panels[0].legend(frameon=False, fontsize="small")
    panels[1].plot(table.get("recurrence", table["stability"]), "o-", color=BLUE)
    panels[1].axhline(STABLE, color="0.6", linestyle=":")
    panels[1].set_ylim(0, 1.05)
    if has_core:
        panels[2].plot(table["core_consistency"].clip(lower=0), "o-", color=BLUE)
        panels[2].set_ylim(-5, 105)
    names = ["relative error", "weakest recurrence", "core consistency, from 0"]
    for axes, name in zip(panels, names, strict=False):
        axes.axvline(choice.rank, color=RED, alpha=0.25, linewidth=8, zorder=0)
        _label_axes(axes, "rank", name)
    return canvas.finished(f"Rank {choice.rank} is recommended")


def consensus(result: Consensus | GenePrograms, *, ax: Any = None) -> Figure:
    """Draw the usages of a consensus as a heat map, and each component's stability as a bar.

    A sample's usages are shown as shares of their sum. The samples are grouped by their most
    used component. Of more than 2,000 samples, an evenly spaced subset is drawn.

    For gene programmes it draws the distances between the components of all starts, in their
    clusters. Beside that is a histogram to choose `density_threshold` from.

    Parameters
    ----------
    result : Consensus or GenePrograms
        The result of `consensus_nmf` or of `gene_programs`.
    ax : matplotlib Axes, sequence of them, Figure or SubFigure, default=None
        Where to draw. One axes is divided among the panels. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        Its axes are the heat map, the bars and the colour bar. Write it with `savefig`.

    See Also
    --------
    factors : Draw the components themselves.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> rates = 1 + 20 * np.kron(np.eye(2), np.ones((20, 10)))
    >>> counts = np.random.default_rng(0).poisson(rates)
    >>> figure = wf.plot.consensus(wf.consensus_nmf(counts, 2, n_init=10, random_state=0))
    >>> [round(float(bar.get_width()), 1) for bar in figure.axes[1].patches]
    [1.0, 1.0]
    >>> figure.savefig("consensus.png")
    """
    if isinstance(result, GenePrograms):
        return draw_clusters(result, ax)
    if not isinstance(result, Consensus):
        raise TypeError(f"result must come from consensus_nmf, not be a {type(result).__name__}")
    usages = to_numpy(result.usages).astype(np.float64)
    shares, count = usages / usages.sum(1, keepdims=True).clip(1e-300), len(result.stability)
    order = np.lexsort([-shares.max(1), result.labels])[:: math.ceil(len(shares) / _MOST_SAMPLES)]
    canvas = Canvas(ax, (9, min(1.8 + 0.3 * count, 12)), 2)
    heat, bars = canvas.panels(2, width_ratios=[4, 1])
    bars.sharey(heat)
    extent = (0, len(shares), count - 0.5, -0.5)
    image = heat.imshow(
        shares[order].T, "Blues", aspect="auto", interpolation="none", vmin=0, vmax=1, extent=extent
    )
    heat.set(xlabel="samples, by main component", ylabel="component")
    whole_numbers(heat.yaxis)
    canvas.figure.colorbar(image, ax=heat, label="share of the sample's usage")
    bars.barh(range(count), result.stability, color=BLUE)
    bars.set(xlabel="stability", xlim=(min(result.stability.min(), 0), 1))
    return canvas.finished(
        f"Consensus of {count} components, relative error {result.rel_error:.4g}"
    )
