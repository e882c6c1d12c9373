from typing import Any

import numpy as np
from matplotlib.figure import Figure

from warpfit.analysis.halves import AGREES, SplitHalf
from warpfit.analysis.mode_kinds import scale_of
from warpfit.analysis.modes import modes_of
from warpfit.plot._canvas import MARKERS, Canvas, colour_of, text_of
from warpfit.plot._factors import chosen_components, chosen_modes
from warpfit.plot._loadings import draw_curves


def split_half(
    result: SplitHalf, *, modes: Any = None, components: Any = None, ax: Any = None
) -> Figure:
    """Draw the models of two halves of the data over each other, and each component's congruence.

    Curves are solid for one half and dashed for the other. Any other mode has one half's loadings
    against the other's, which lie on the diagonal if they agree.

    Parameters
    ----------
    result : SplitHalf
        The result of `split_half`.
    modes : int, str or sequence of them, default=None
        The modes to draw, by number or name. None draws all but the one that was split.
    components : int or sequence of int, default=None
        The components to draw. None draws the ten largest.
    ax : matplotlib Axes, sequence of them, Figure or SubFigure, default=None
        Where to draw. One axes is divided among the panels. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        It has an axes for each mode, and one for the congruences. Write it with `savefig`.

    See Also
    --------
    factors : Draw one model.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 10, 2)))
    >>> figure = wf.plot.split_half(wf.split_half(x, 2, random_state=0))
    >>> figure.get_suptitle()
    'The halves match with a score of 1.000'
    >>> figure.savefig("halves.png")
    """
    if not isinstance(result, SplitHalf):
        raise TypeError(f"result must come from split_half, not be a {type(result).__name__}")
    first, second = result.models
    known = chosen_modes(modes_of(first), modes)
    shared = [mode for mode in known if mode.number != result.mode and mode.sizes is None]
    shown = chosen_components(first, first.rank, components)
    canvas = Canvas(ax, (1.9 + 3.2 * len(shared), 3.1), len(shared) + 1)
    *panels, bars = canvas.panels(len(shared) + 1, width_ratios=[2] * len(shared) + [1])
    for axes, mode in zip(panels, shared, strict=True):
        other = second._mode(mode.number).loadings
        other = other * np.where((other * mode.loadings).sum(0) < 0, -1, 1)
        if (places := scale_of(mode)) is not None:
            unnamed = dict.fromkeys(shown, "")
            draw_curves(axes, mode, places, unnamed, ls="-", alpha=0.45, lw=2.5, marker="")
            draw_curves(
                axes, mode._replace(loadings=other), places, unnamed, ls="--", lw=1.2, marker=""
            )
            axes.set_ylabel("loading")
            continue
        axes.axline((0, 0), slope=1, color="0.8", linewidth=0.8)
        for k in shown:
            style: dict[str, Any] = {
                "ms": 4,
                "alpha": 0.7,
                "mew": 0,
                "rasterized": len(other) > 2000,
            }
            axes.plot(
                mode.loadings[:, k],
                other[:, k],
                MARKERS[k % len(MARKERS)],
                color=colour_of(k),
                **style,
            )
        axes.set(xlabel=f"{text_of(mode.title)}, first half", ylabel="second half")
    drawn = bars.barh([*map(str, shown)], result.congruence[shown], color=[*map(colour_of, shown)])
    for bar, value in zip(drawn, result.congruence[shown], strict=True):
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        bars.text(0.06, bar.get_center()[1], f"{value:.3f}", va="center", size="small", bbox=box)
    bars.axvline(AGREES, color="black", linestyle=":", linewidth=0.8)
    bars.set(xlabel="congruence", ylabel="component", xlim=(0, 1))
    bars.invert_yaxis()
    return canvas.finished(f"The halves match with a score of {result.score:.3f}")
