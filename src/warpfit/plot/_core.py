from typing import Any

import numpy as np
from matplotlib.figure import Figure

from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.plot._canvas import BLUE, RED, Canvas, text_of, whole_numbers

_MOST_BARS, _MOST_MAPS = 12, 4


def core(model: TuckerModel, *, ax: Any = None) -> Figure:
    """Draw a Tucker model's core: its largest entries, and its first slices as heat maps.

    An entry says how strongly one component of each mode act together. A few large entries make
    a model easy to read, and a diagonal core means that CP would do.

    Parameters
    ----------
    model : TuckerModel
        A fitted model. Heat maps are drawn for two or three modes, for up to four slices along
        the mode of the lowest rank.
    ax : matplotlib Axes, sequence of them, Figure or SubFigure, default=None
        Where to draw. One axes is divided among the panels. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        Its first axes has the bars. Write it with `savefig`.

    See Also
    --------
    factors : Draw the components that the core joins.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> figure = wf.plot.core(wf.tucker(1 / (1 + np.indices((9, 9, 9)).sum(0)), 2))
    >>> figure.axes[0].get_yticklabels()[0].get_text()
    '0, 0, 0 (+)'
    >>> figure.savefig("core.png")
    """
    if not isinstance(model, TuckerModel):
        raise TypeError(f"model must be a TuckerModel, not {type(model).__name__}")
    entries = to_numpy(model.core).astype(float)
    reach = abs(entries).max() or 1
    squares = (entries / reach).ravel() ** 2
    top = np.argsort(-squares, kind="stable")[:_MOST_BARS]
    titles = [text_of(model._mode(mode).title) for mode in range(entries.ndim)]
    cut = int(np.argmin(entries.shape))
    slices: Any = {2: entries[None], 3: np.moveaxis(entries, cut, 0)[:_MOST_MAPS]}.get(
        entries.ndim, []
    )
    down, across = (
        title for mode, title in enumerate(titles[:3]) if entries.ndim == 2 or mode != min(cut, 2)
    )

    canvas = Canvas(ax, (8 if len(slices) else 5, 3.2 + 0.8 * (len(slices) > 2)), 1 + len(slices))
    sides = canvas.area.subgridspec(
        1, 1 + bool(len(slices)), width_ratios=[2, 3][: 1 + bool(len(slices))]
    )
    bars, negative = canvas.panel(sides[0]), entries.ravel()[top] < 0
    places = zip(*np.unravel_index(top, entries.shape), strict=True)
    names = [
        f"{', '.join(map(str, at))} ({'−' if minus else '+'})"
        for at, minus in zip(places, negative, strict=True)
    ]
    drawn = bars.barh(
        names, 100 * squares[top] / (squares.sum() or 1), color=np.where(negative, BLUE, RED)
    )
    bars.bar_label(drawn, fmt="%.2g", padding=2, fontsize="small")
    bars.set(xlabel="% of the core's sum of squares", ylabel=", ".join(titles))
    bars.margins(x=0.15)
    bars.invert_yaxis()
    maps = []
    for number, cells in enumerate(slices):
        if not number:
            grid = sides[1].subgridspec(1 + (len(slices) > 2), min(len(slices), 2))
        maps.append(axes := canvas.panel(grid[number]))
        image = axes.imshow(cells, "RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
        axes.set(xlabel=across, ylabel=down)
        axes.set_title(f"{titles[cut]}: component {number}" * (entries.ndim == 3), fontsize="small")
        whole_numbers(axes.xaxis)
        whole_numbers(axes.yaxis)
    if maps:
        canvas.figure.colorbar(image, ax=maps)
    return canvas.finished(f"Core of rank {model.rank}")
