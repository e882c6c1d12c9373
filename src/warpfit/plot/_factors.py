import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warpfit.analysis.mode_kinds import grouping_of, profiles_of, scale_of
from warpfit.analysis.modes import modes_of
from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.labels import mode_of
from warpfit.decomposition.mode import Mode
from warpfit.decomposition.model import Decomposition
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.plot import _loadings
from warpfit.plot._canvas import Canvas

_MOST_COMPONENTS, _MOST_GROUPS = 10, 60
_MOST_BARS, _MOST_NUMBERED_BARS = 40, 15
_CURVES_ACROSS, _POINTS_ACROSS, _BARS_ACROSS = 3, 4, 6
_WIDTH = 8.0


class _Row(NamedTuple):
    height: float  # in inches
    across: int  # places, of which the last may stay empty
    panels: Sequence[Callable[[Axes], None]]


def chosen_modes(modes: list[Mode], wanted: Any) -> list[Mode]:
    if wanted is None:
        return modes
    known = {mode.number: mode for mode in modes}
    names = tuple(known[m].name if m in known else None for m in range(max(known) + 1))
    listed = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    numbers = [mode_of(mode, names, "each of modes") for mode in listed]
    if not numbers or {*numbers} - {*known}:
        raise ValueError(f"modes must be among those that have a factor, {[*known]}, not {wanted}")
    return [known[number] for number in numbers]


def chosen_components(model: Any, count: int, wanted: Any) -> list[int]:
    if wanted is None:
        sizes = to_numpy(model.weights) if hasattr(model, "weights") else np.zeros(count)
        return [*map(int, np.argsort(-sizes, kind="stable")[:_MOST_COMPONENTS])]
    listed = wanted if isinstance(wanted, Iterable) else [wanted]
    numbers = [checks.at_least(k, "each of components", 0) for k in listed]
    if not numbers or max(numbers) >= count:
        raise ValueError(f"components must be numbers from 0 to {count - 1}, not {wanted}")
    return numbers


def _captions(model: Any, mode: Mode, components: list[int]) -> dict[int, str]:
    shares = getattr(model, "component_variance", None)
    if isinstance(model, TuckerModel):
        shares = model.component_variance[mode.number]
    own = [k for k in components if k < mode.loadings.shape[1]]
    return {k: f"{k}" if shares is None else f"{k} ({100 * shares[k]:.3g} %)" for k in own}


def _coordinate(mode: Mode, by: Any) -> str | None:
    if by is None:
        return grouping_of(mode)
    if (name := next((name for name in by if name in mode.coords), None)) is not None:
        values = mode.coords[name]
        if values.dtype.kind not in "iufM" and (count := len(np.unique(values))) > _MOST_GROUPS:
            raise ValueError(f"{name} has {count} values, but a figure shows {_MOST_GROUPS} groups")
    return name


def _curve_rows(model: Any, modes: list[Mode], components: list[int]) -> list[_Row]:
    def draw(mode: Mode, has_legend: bool, axes: Axes) -> None:
        places = scale_of(mode)
        assert places is not None
        _loadings.draw_curves(axes, mode, places, _captions(model, mode, components))
        axes.set_ylabel("loading")
        if has_legend and axes.get_legend_handles_labels()[0]:
            place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1.05)}
            axes.legend(title="component", frameon=False, fontsize="small", **place)

    # Tucker's modes each have components of their own.
    is_tucker = isinstance(model, TuckerModel)
    across = min(len(modes), 2 if is_tucker or len(modes) == 4 else _CURVES_ACROSS)
    runs = (modes[first : first + across] for first in range(0, len(modes), across))
    return [
        _Row(2.7, across, [partial(draw, m, is_tucker or m is run[-1]) for m in run])
        for run in runs
    ]


def _other_rows(model: Any, mode: Mode, components: list[int], by: Any) -> list[_Row]:
    """A panel for each component."""
    captions, name = _captions(model, mode, components), _coordinate(mode, by)
    most_bars = _MOST_NUMBERED_BARS if mode.labels is None else _MOST_BARS
    profiles = profiles_of(mode) if by is None or name is None else None
    has_bars = len(mode.loadings) <= most_bars and (by is None or name is None) and not profiles
    shown = mode.loadings[:, [*captions]]

    def draw(k: int, is_first: bool, axes: Axes) -> None:
        if has_bars:
            _loadings.draw_bars(axes, mode, k, name, labelled=is_first)
            axes.update_datalim([(shown.min(), 0), (shown.max(), 0)])
            axes.autoscale_view(scaley=False)
        elif profiles:
            _loadings.draw_profiles(axes, mode, profiles, k)
        elif name is not None:
            _loadings.draw_by(axes, mode, k, name)
        elif mode.labels is None or mode.sizes is not None:
            _loadings.draw_in_place(axes, mode, k)
        else:
            _loadings.draw_ranked(axes, mode, k)
        if is_first and not has_bars:
            axes.set_ylabel("loading")
        axes.set_title(f"component {captions[k]}" if across < 5 else captions[k], fontsize="small")

    count, most = len(captions), _BARS_ACROSS if has_bars else _POINTS_ACROSS
    across = math.ceil(count / math.ceil(count / most)) if count else 1
    height = 0.75 + 0.155 * max(len(mode.loadings), 4) if has_bars else 2.5
    panels = [partial(draw, k, place % across == 0) for place, k in enumerate(captions)]
    return [_Row(height, across, panels[n : n + across]) for n in range(0, count, across)]


def _title(model: Any, count: int, shown: int) -> str:
    title = f"NMF of rank {count}"
    if isinstance(model, Decomposition):
        name, value = model._figure
        title = f"{model._kind} of rank {model.rank}, {name} {value:.{6 if value > 10 else 4}g}"
    return title + f": {shown} of {count} components" * (shown < count)


def draw_factors(
    model: Any, modes: list[Mode], components: Any = None, by: Any = None, ax: Any = None
) -> Figure:
    count = max(mode.loadings.shape[1] for mode in modes)
    shown = chosen_components(model, count, components)
    by = [by] if isinstance(by, str) else [] if by is False else by
    known = sorted({name for mode in modes for name in mode.coords})
    if unknown := [name for name in by or () if name not in known]:
        raise ValueError(f"by must be among the coordinates of the modes, {known}, not {unknown}")

    def is_curve(mode: Mode) -> bool:
        return scale_of(mode) is not None and not any(name in mode.coords for name in by or ())

    rows: list[_Row] = []
    for are_curves, run in groupby(modes, is_curve):
        if are_curves:
            rows += _curve_rows(model, [*run], shown)
        else:
            rows += [row for mode in run for row in _other_rows(model, mode, shown, by)]
    heights, panels = [row.height for row in rows], sum(len(row.panels) for row in rows)
    width = min(_WIDTH, 2.5 + 2.5 * max(row.across for row in rows))
    canvas = Canvas(ax, (width, sum(heights) + 0.3 + 0.15 * len(rows)), panels)
    # What is around the panels takes about the same height in every row.
    grid = canvas.area.subgridspec(
        len(rows), 1, height_ratios=[h - 0.65 for h in heights], hspace=0.04
    )
    for number, row in enumerate(rows):
        places = grid[number].subgridspec(1, row.across)
        for place, draw in enumerate(row.panels):
            draw(canvas.panel(places[place]))
    return canvas.finished(_title(model, count, len(shown)))


def factors(
    model: Any,
    *,
    modes: Any = None,
    components: Any = None,
    by: Any = None,
    ax: Any = None,
) -> Figure:
    """Draw a model's components, with each mode as what it is.

    - Times, wavelengths and doses get curves over each other, on a logarithmic axis if they span
      decades. A mode counts as such by its name, its labels, or the smoothness of its loadings.
    - Up to 40 other slices, or 15 with no labels, get a labelled bar each.
    - More get a point each. Those with labels, such as genes, are in order of loading, with names
      on the largest.
    - Samples are put in groups by a coordinate, such as their status.
    - PARAFAC2's rows get a curve for each slice, up to 60, if they are times or the like.

    Parameters
    ----------
    model : CPModel, TuckerModel, Parafac2Model, Consensus, GenePrograms or NMF
        A fitted model. An NMF has only the features' mode. A mode that Tucker left
        uncompressed is omitted.
    modes : int, str or sequence of them, default=None
        The modes to draw, by number or name. None draws all.
    components : int or sequence of int, default=None
        The components to draw. None draws up to ten: the largest of CP, and otherwise the first.
    by : str, sequence of str, or False, default=None
        A coordinate to draw its mode's slices against: in groups, or along an axis if it has many
        numbers. None takes a mode's first coordinate of up to 12 groups, and False none.
    ax : matplotlib Axes, sequence of them, Figure or SubFigure, default=None
        Where to draw. One axes is divided if there are several panels. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        It has an axes for each mode with curves, and one for each component of any other mode.
        Write it with `savefig`.

    See Also
    --------
    gene_modules : The entries that stand out in each component, as a table.

    Examples
    --------
    >>> import numpy as np
    >>> import xarray as xr
    >>> import warpfit as wf
    >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 4, 2)))
    >>> x = xr.DataArray(x, {"dose": [0.1, 1, 10, 100]}, ["donor", "gene", "dose"])
    >>> figure = wf.plot.factors(wf.cp(x, 2, random_state=0), modes="dose")
    >>> [(axes.get_xlabel(), axes.get_xscale()) for axes in figure.axes]
    [('dose', 'log')]
    >>> figure.savefig("factors.png")
    """
    return draw_factors(model, chosen_modes(modes_of(model), modes), components, by, ax)
