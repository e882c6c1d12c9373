import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warpfit.data.arrays import to_numpy
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.tucker_model import TuckerModel

_MOST_COMPONENTS = 10  # Matplotlib has as many colours
_MOST_TICKS = 12
_LONGEST_TICK = 20


def factors(model: CPModel | TuckerModel) -> Figure:
    """A row for each component, up to the ten largest, and a column for each mode."""
    if isinstance(model, CPModel):
        weights, modes, kind = to_numpy(model.weights), [*range(len(model.factors))], "CP"
        shown = np.argsort(-weights, kind="stable")[:_MOST_COMPONENTS]
        count, captions = len(weights), [f"{i}: {weights[i]:.3g}" for i in shown]
    elif isinstance(model, TuckerModel):
        modes, kind = [m for m in range(len(model.factors)) if m not in model.whole_modes], "Tucker"
        count = max(model.rank[mode] for mode in modes)
        shown = np.arange(min(count, _MOST_COMPONENTS))
        captions = [*map(str, shown)]
    else:
        raise TypeError(f"model must be a CPModel or a TuckerModel, not {type(model).__name__}")
    order = len(modes)
    figure = Figure(
        figsize=(
            3.4 * order + 0.6,
            0.9 * len(shown) + (1.4 if all(labels is None for labels in model.labels) else 2.4),
        ),
        layout="constrained",
    )
    grid = figure.subplots(len(shown), order, sharex="col", sharey="col", squeeze=False)
    for column, mode in enumerate(modes):
        factor = to_numpy(model.factors[mode])
        places = _label_axis(grid[-1, column], model.labels[mode], len(factor))
        ascending = np.argsort(places, kind="stable")
        for row, component in enumerate(shown[: factor.shape[1]]):
            axes = grid[row, column]
            axes.axhline(0, color="0.8", linewidth=0.6)
            marker = "." if len(factor) <= 40 else ""
            axes.plot(places[ascending], factor[ascending, component], f"C{row}{marker}-", lw=0.9)
            axes.spines[["top", "right"]].set_visible(False)
        for axes in grid[factor.shape[1] :, column]:  # a lower rank leaves these empty
            axes.spines[["top", "right", "left"]].set_visible(False)
            axes.yaxis.set_visible(False)
        grid[-1, column].set_xlabel(model.mode_names[mode] or f"mode {mode}", parse_math=False)
    for row, caption in enumerate(captions):
        grid[row, 0].set_ylabel(caption)
    part = f", the {len(shown)} largest components" if len(shown) < count else ""
    figure.suptitle(f"{kind} of rank {model.rank}, relative error {model.rel_error:.4g}{part}")
    figure.supylabel("component: weight" if kind == "CP" else "component", fontsize="medium")
    return figure


def _label_axis(axes: Axes, labels: np.ndarray | None, size: int) -> np.ndarray:
    """Where each entry of a mode goes. Numbers are their own places; other labels become ticks."""
    if labels is not None and np.asarray(labels).dtype.kind in "iuf":
        return np.asarray(labels)
    places = np.arange(size)
    if labels is not None:
        ticks = places[:: -(-size // _MOST_TICKS)]
        text = np.asarray(labels)[ticks]
        if text.dtype.kind == "M":
            text = np.datetime_as_string(text, unit="auto")
        elif text.dtype.kind == "m":
            text = text.astype("timedelta64[us]").astype(object)
        short = [
            s if len(s) <= _LONGEST_TICK else s[: _LONGEST_TICK - 1] + "…" for s in map(str, text)
        ]
        axes.set_xticks(ticks, short, rotation=90, parse_math=False)
    return places
