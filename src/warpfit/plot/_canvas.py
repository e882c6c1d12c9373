"""Where a plot goes, and the look that all plots share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure, FigureBase
from matplotlib.gridspec import SubplotSpec
from matplotlib.ticker import MaxNLocator

from warpfit.analysis.mode_kinds import label_text

# After Okabe and Ito: they differ for every common kind of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
BLUE, RED = COLOURS[:2]
MARKERS = "os^DvPX*"
LEADER = {"arrowstyle": "-", "color": "0.75", "linewidth": 0.4, "shrinkA": 1}  # from a name
_LONGEST_LABEL, _ENDING = 28, 9


def colour_of(component: int) -> str:
    return COLOURS[component % len(COLOURS)]


def text_of(label: Any) -> str:
    """Short, and never taken for mathematics."""
    text = " ".join(label_text(label).splitlines())
    if text[_LONGEST_LABEL:]:  # long names often differ only at the end
        text = f"{text[: _LONGEST_LABEL - _ENDING - 1]}…{text[-_ENDING:]}"
    return text.replace("$", r"\$")


def whole_numbers(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def dates(axis: Any) -> None:
    axis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
    axis.set_major_formatter(ConciseDateFormatter(locator))


class Canvas:
    """For `count` panels: a new figure of `size` inches, or the user's figure or axes.

    One axes is divided up if there are several panels.
    """

    def __init__(self, ax: Any, size: tuple[float, float], count: int) -> None:
        self._given: list[Axes] = []
        self._has_title = ax is None or isinstance(ax, FigureBase)
        if self._has_title:
            self.figure = Figure(figsize=size, layout="constrained") if ax is None else ax
            self.area: SubplotSpec = self.figure.add_gridspec()[0]
            return
        given = [*np.ravel(ax)]
        if not given or not all(isinstance(axes, Axes) for axes in given):
            raise TypeError(f"ax must be Matplotlib's axes or figure, not {type(ax).__name__}")
        self.figure, area = given[0].figure, given[0].get_subplotspec()
        self.area = area or self.figure.add_gridspec()[0]
        if len(given) == count:
            self._given = given
        elif len(given) == 1 and area:
            given[0].remove()
        else:
            raise ValueError(f"this plot has {count} panels, but ax has {len(given)}")

    def panel(self, area: SubplotSpec) -> Axes:
        if self._given:
            return self._given.pop(0)
        axes: Axes = self.figure.add_subplot(area)
        axes.spines[["top", "right"]].set_visible(False)
        return axes

    def panels(self, count: int, area: SubplotSpec | None = None, **ratios: Any) -> list[Axes]:
        """Side by side."""
        grid = (area or self.area).subgridspec(1, count, **ratios)
        return [self.panel(grid[place]) for place in range(count)]

    def finished(self, title: str = "") -> Figure:
        if self._has_title and title:
            self.figure.suptitle(title)
        root: Figure = self.figure.get_figure(root=True)
        return root
