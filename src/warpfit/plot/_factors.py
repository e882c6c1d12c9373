import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warpfit.analysis.modes import Mode, modes_of
from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.tucker_model import TuckerModel

_MOST_COMPONENTS = 10  # Matplotlib has as many colours
_MOST_TICKS = 12
_LONGEST_TICK = 20
_MOST_BARS = 100


def factors(model: Any) -> Figure:
    """Draw a model's components, with a row for each and a column for each mode.

    It shows up to ten components: the largest of CP, and otherwise the first. A mode's labels
    are on its axis. Up to 100 entries with names get bars, and all else gets lines.

    Parameters
    ----------
    model : CPModel, TuckerModel, Consensus, GenePrograms, NMF or SemiSupervisedNMF
        A fitted model. An NMF has only the features' mode. A mode that Tucker left
        uncompressed is omitted.

    Returns
    -------
    figure : matplotlib.figure.Figure
        Its axes are in rows, one for each component. Write it with `savefig`.

    See Also
    --------
    gene_modules : The entries that stand out in each component, as a table.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 10, 2)))
    >>> figure = wf.plot.factors(wf.cp(x, 2, random_state=0))
    >>> [axes.get_xlabel() for axes in figure.axes[-3:]]
    ['mode 0', 'mode 1', 'mode 2']
    >>> figure.savefig("factors.png")
    """
    return draw_factors(model, modes_of(model))


def draw_factors(model: Any, modes: list[Mode]) -> Figure:
    count = max(mode.loadings.shape[1] for mode in modes)
    shown, title = np.arange(min(count, _MOST_COMPONENTS)), f"NMF of rank {count}"
    captions = [*map(str, shown)]
    if isinstance(model, (CPModel, TuckerModel)):
        kind = type(model).__name__.removesuffix("Model")
        title = f"{kind} of rank {model.rank}, relative error {model.rel_error:.4g}"
    if is_cp := isinstance(model, CPModel):
        weights = to_numpy(model.weights)
        shown = np.argsort(-weights, kind="stable")[:_MOST_COMPONENTS]
        captions = [f"{i}: {weights[i]:.3g}" for i in shown]
    margin = 1.4 if all(mode.labels is None for mode in modes) else 2.4
    size = max(3.4 * len(modes) + 0.6, 6), 0.9 * len(shown) + margin
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(shown), len(modes), sharex="col", sharey="col", squeeze=False)
    for column, mode in zip(grid.T, modes, strict=True):
        _draw_mode(column, mode, shown[: mode.loadings.shape[1]])
    for row, caption in enumerate(captions):
        grid[row, 0].set_ylabel(caption)
    which = "largest" if title.startswith(("CP", "Tucker")) else "first"
    figure.suptitle(title + f", the {len(shown)} {which} components" * (len(shown) < count))
    figure.supylabel("component: weight" if is_cp else "component", fontsize="medium")
    return figure


def _draw_mode(column: np.ndarray, mode: Mode, shown: np.ndarray) -> None:
    """Labels that are numbers or times get lines. Names have no order, so they get bars."""
    labels, size = _as_numbers(mode.labels), len(mode.loadings)
    positions = _label_axis(column[-1], labels, size)
    named = labels is not None and labels.dtype.kind in "OU"
    ascending = np.argsort(positions, kind="stable")
    for row, (axes, component) in enumerate(zip(column, shown, strict=False)):
        axes.axhline(0, color="0.8", linewidth=0.6)
        values = mode.loadings[ascending, component]
        if named and size <= _MOST_BARS:
            axes.bar(positions, values, color=f"C{row}")
        else:
            axes.plot(positions[ascending], values, f"C{row}{'.' * (size <= 40)}-", lw=0.9)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in column[len(shown) :]:  # a lower rank leaves these empty
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.yaxis.set_visible(False)
    column[-1].set_xlabel(mode.title[: 2 * _LONGEST_TICK], parse_math=False)


def _as_numbers(labels: Any) -> np.ndarray | None:
    """Parse labels such as wavelengths, which a table gives as text. Codes like 007 stay text."""
    if labels is None or (labels := np.asarray(labels)).dtype.kind != "U":
        return labels
    try:
        numbers = labels.astype(float)
    except ValueError:
        return labels
    padded = any(label[:1] == "0" and label[1:2].isdigit() for label in labels)
    return numbers if np.isfinite(numbers).all() and not padded else labels


def _label_axis(axes: Axes, labels: np.ndarray | None, size: int) -> np.ndarray:
    """The x of each entry. Numeric labels are the x themselves, and others become ticks."""
    if labels is not None and labels.dtype.kind in "iuf":
        return labels
    positions = np.arange(size)
    if labels is not None:
        ticks = positions[:: math.ceil(size / _MOST_TICKS)]
        text = labels[ticks]
        if text.dtype.kind == "M":
            text = np.datetime_as_string(text, unit="auto")
        elif text.dtype.kind == "m":
            text = text.astype("timedelta64[us]").astype(object)
        short = [s[: _LONGEST_TICK - 1] + "…" if s[_LONGEST_TICK:] else s for s in map(str, text)]
        axes.set_xticks(ticks, short, rotation=90, parse_math=False)
    return positions
