from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from warpfit.analysis.rank import RankChoice
from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.congruence import ALIKE
from warpfit.decomposition.model import Decomposition

_MOST_SAMPLES = 2000  # a figure has no more pixels across


def _tidy(axes: Any, xlabel: str, ylabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)


def convergence(model: Decomposition) -> Figure:
    """The error after each sweep, and how much each sweep gained."""
    if not isinstance(model, Decomposition):
        raise TypeError(f"model must be a CPModel or a TuckerModel, not {type(model).__name__}")
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    (errors, gains), history = figure.subplots(1, 2), model.history
    sweeps, falls = np.arange(1, len(history) + 1), -np.diff(history)
    errors.plot(sweeps, history, marker="." * (len(history) <= 40))
    if len(history) and history.max() > 30 * history.min() > 0:
        errors.set_yscale("log")
    if (falls > 0).any():
        gains.semilogy(
            sweeps[1:][falls > 0], (falls / history[:-1].clip(1e-300))[falls > 0], ".-", ms=3
        )
    _tidy(errors, "sweep", "relative error")
    _tidy(gains, "sweep", "share of the error removed")
    figure.suptitle(f"{'Converged' if model.converged else 'Stopped'} after {model.n_iter} sweeps")
    return figure


def rank_choice(choice: RankChoice) -> Figure:
    """The columns of `select_rank`'s table, with the recommended rank marked."""
    if not isinstance(choice, RankChoice):
        raise TypeError(f"choice must be the result of select_rank, not {type(choice).__name__}")
    table = choice.table
    has_core = "core_consistency" in table and table["core_consistency"].notna().any()
    figure = Figure(figsize=(3.3 * (2 + has_core), 2.9), layout="constrained")
    panels = figure.subplots(1, 2 + has_core)
    panels[0].plot(table["train_error"], "o-", color="0.6", label="training")
    panels[0].plot(table["held_out_error"], "o-", label="held out")
    errors = table[["train_error", "held_out_error"]].to_numpy()
    if errors.max() > 10 * errors.min() > 0:
        panels[0].set_yscale("log")
    panels[0].legend(frameon=False)
    panels[1].plot(table["stability"], "o-")
    panels[1].axhline(ALIKE, color="0.6", linestyle=":")
    panels[1].set_ylim(0, 1.05)
    if has_core:
        panels[2].plot(table["core_consistency"].clip(lower=0), "o-")
        panels[2].set_ylim(-5, 105)
    names = ["relative error", "stability across starts", "core consistency, from 0"]
    for axes, name in zip(panels, names, strict=False):
        axes.axvline(choice.rank, color="C1", alpha=0.3, linewidth=8, zorder=0)
        _tidy(axes, "rank", name)
    figure.suptitle(f"Rank {choice.rank} is recommended")
    return figure


def consensus(result: Any) -> Figure:
    """Each sample's shares of the components, grouped by its main one, and their stability."""
    from warpfit.analysis.consensus import Consensus

    if not isinstance(result, Consensus):
        raise TypeError(f"result must come from consensus_nmf, not be a {type(result).__name__}")
    usages = to_numpy(result.usages).astype(np.float64)
    shares, count = usages / usages.sum(1, keepdims=True).clip(1e-300), len(result.stability)
    order = np.lexsort([-shares.max(1), result.labels])[:: -(-len(shares) // _MOST_SAMPLES)]
    figure = Figure(figsize=(9, min(1.8 + 0.3 * count, 12)), layout="constrained")
    heat, bars = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    extent = (0, len(shares), count - 0.5, -0.5)
    image = heat.imshow(
        shares[order].T, "Blues", aspect="auto", interpolation="none", vmin=0, vmax=1, extent=extent
    )
    heat.set(xlabel="samples, by main component", ylabel="component")
    heat.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=heat, label="share of the sample's usage")
    bars.barh(range(count), result.stability)
    bars.set(xlabel="stability", xlim=(min(result.stability.min(), 0), 1))
    figure.suptitle(f"Consensus of {count} components, relative error {result.rel_error:.4g}")
    return figure
