"""Figures of single slices: which are outliers, and what the model leaves of one."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from scipy.special import kl_div

from warpfit.analysis.diagnostics import data_of, decomposition_of, rows_of
from warpfit.analysis.mode_kinds import is_grouping, scale_of, spans_decades
from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.disk import in_memory
from warpfit.data.inputs.labels import mode_of
from warpfit.decomposition.mode import Mode
from warpfit.decomposition.model import Decomposition
from warpfit.decomposition.parafac2_model import Parafac2Model
from warpfit.plot._canvas import (
    BLUE,
    LEADER,
    MARKERS,
    RED,
    Canvas,
    colour_of,
    dates,
    text_of,
    whole_numbers,
)
from warpfit.plot._loadings import groups_in, set_scale

_MOST_NAMED, _MOST_TICKS, _MOST_GROUPS = 8, 30, 14
_GREY_IF_MISSING = {
    name: colormaps[name].with_extremes(bad="0.8") for name in ("viridis", "RdBu_r")
}
_LETTER, _LINE, _STEPS = 0.016, 0.055, (0, 1, -1, 2, -2, 3, -3, -4)
MOST_CELLS = 1 << 24  # of a slice


def _name_points(axes: Axes, table: pd.DataFrame, named: np.ndarray) -> None:
    """Each name takes the nearest place that is free, in shares of the axes."""
    points = table[["leverage", "residual"]].to_numpy()
    shares = points / [axes.get_xlim()[1], axes.get_ylim()[1]]
    boxes = [(x - 0.01, x + 0.01, y) for x, y in shares[named]]  # left, right and height
    for row in named:
        text, (x, y) = text_of(table.index[row]), shares[row]
        width = _LETTER * len(text)
        lefts = [left for left in (x + 0.025, x - 0.025 - width) if 0 < left < 1 - width] or [0.01]
        places = [(left, y + _LINE * step) for step in _STEPS for left in lefts]
        free = (
            (left, height)
            for left, height in places
            if all(
                b < left or left + width < a or abs(height - h) >= 0.9 * _LINE for a, b, h in boxes
            )
        )
        left, height = next(free, places[0])
        boxes.append((left, left + width, height))
        is_right = left > x
        axes.annotate(
            text,
            points[row],
            (left if is_right else left + width, height),
            textcoords="axes fraction",
            arrowprops=None if height == y else LEADER | {"relpos": (not is_right, 0.5)},
            ha="left" if is_right else "right",
            va="center",
            fontsize="small",
            in_layout=False,
        )


def outliers(table: pd.DataFrame, *, by: str | None = None, ax: Any = None) -> Figure:
    """Draw each slice's residual against its leverage, with their limits as dashed lines.

    A slice above the others holds something that the model lacks. One far to the right has shaped
    the model on its own. Outliers get a ring, and the eight furthest out get their names.

    Parameters
    ----------
    table : pandas.DataFrame
        The result of `diagnose`, or some of its rows.
    by : str, default=None
        A column, such as a patient's status, to colour the points by: numbers, dates, or up to 14
        groups.
    ax : matplotlib Axes, Figure or SubFigure, default=None
        Where to draw. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        Write it with `savefig`.

    See Also
    --------
    residuals : Draw one of the slices.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> x = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 20, 2)))
    >>> x += rng.normal(0, 0.1, x.shape) * np.where(np.arange(20) == 7, 5, 1)
    >>> figure = wf.plot.outliers(wf.diagnose(wf.cp(x, 2, random_state=0), x, mode=2))
    >>> [name.get_text() for name in figure.axes[0].texts]
    ['7']
    >>> figure.savefig("outliers.png")
    """
    if not (isinstance(table, pd.DataFrame) and {"leverage", "residual", "outlier"} <= {*table}):
        raise TypeError(f"table must be the result of diagnose, not this {type(table).__name__}")
    if by is not None and by not in table:
        raise ValueError(f"by must be one of the table's columns, {[*table]}, not {by!r}")
    canvas = Canvas(ax, (6.4 if by else 5.2, 3.8), 1)
    (axes,), flagged = canvas.panels(1), table[table["outlier"]]
    style: dict[str, Any] = {"s": 22, "linewidths": 0, "rasterized": len(table) > 2000}
    if by is None:
        axes.scatter(table["leverage"], table["residual"], color=BLUE, alpha=0.7, **style)
    elif (values := table[by].to_numpy()).dtype.kind in "iufM" and not is_grouping(values):
        is_date, style["plotnonfinite"] = values.dtype.kind == "M", True
        style |= {"c": date2num(values) if is_date else values, "cmap": _GREY_IF_MISSING["viridis"]}
        drawn = axes.scatter(table["leverage"], table["residual"], **style)
        bar = canvas.figure.colorbar(drawn, ax=axes, label=text_of(by))
        if is_date:
            dates(bar.ax.yaxis)
    else:
        groups, codes = groups_in(np.asarray(values, str if values.dtype.kind == "O" else None))
        if len(groups) > _MOST_GROUPS:
            raise ValueError(
                f"{by} has {len(groups)} values, but colours tell {_MOST_GROUPS} apart"
            )
        for k, name in enumerate(groups):
            own: dict[str, Any] = {
                "color": colour_of(k),
                "marker": MARKERS[(k + k // 8) % len(MARKERS)],
            }
            points = table[codes == k]
            axes.scatter(points["leverage"], points["residual"], label=f" {name}", **style, **own)
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        axes.legend(title=text_of(by), frameon=False, fontsize="small", **place)
    axes.plot(flagged["leverage"], flagged["residual"], "o", ms=9, mfc="none", mec=RED)
    limits = [table.attrs.get(f"{name}_limit", np.nan) for name in ("leverage", "residual")]
    for line, limit, most in zip((axes.axvline, axes.axhline), limits, (1, np.inf), strict=True):
        if limit < most:
            line(limit, color="0.6", linestyle="--", linewidth=0.8)
    excess = (table[["leverage", "residual"]] / limits).max(axis=1).to_numpy()
    worst = np.argsort(-excess, kind="stable")
    is_named = table["outlier"].to_numpy()[worst] | (len(table) <= _MOST_NAMED)
    axes.set(xlabel="leverage", ylabel="residual, root mean square")
    axes.margins(0.08)
    axes.set(xlim=(0, None), ylim=(0, None))
    _name_points(axes, table, worst[is_named][:_MOST_NAMED])
    return canvas.finished(
        f"Outliers along {text_of(table.index.name)}: {len(flagged)} of {len(table)}"
    )


def _data_slices(source: CheckedInput, mode: int, run: slice) -> np.ndarray:
    """In float64, with NaN in missing cells."""
    window = (*[slice(None)] * mode, run)
    if source.sparse is None:
        cells = to_numpy(in_memory(source.values[window])).astype(float)
    else:
        shape = (*source.shape[:mode], run.stop - run.start, *source.shape[mode + 1 :])
        cells, stored = np.zeros(shape), np.zeros(shape, bool)
        for places, values in source.sparse.pieces(
            "x", torch.float64, torch.device("cpu"), MOST_CELLS
        ):
            own = (places[mode] >= run.start) & (places[mode] < run.stop)
            at = tuple((p[own] - run.start * (m == mode)).numpy() for m, p in enumerate(places))
            np.add.at(cells, at, values[own].numpy())
            stored[at] = True
        cells[~stored] = np.nan if source.stored_only else 0
    if source.mask is not None:
        cells[~to_numpy(in_memory(source.mask[window])).astype(bool)] = np.nan
    return cells


def _model_slices(model: Decomposition, mode: int, run: slice) -> np.ndarray:
    def own(values: np.ndarray | None) -> np.ndarray | None:
        return (
            values
            if values is None or values.shape[mode] == 1
            else values[*[slice(None)] * mode, run]
        )

    factors = [f[run] if m == mode else f for m, f in enumerate(model.factors)]
    one = replace(model, factors=factors, center=own(model.center), scale=own(model.scale))
    if mode in (whole := getattr(model, "whole_modes", ())):
        vars(one)["whole_modes"] = tuple(m for m in whole if m != mode)
    return to_numpy(one.to_dense()).astype(float)


def _place_of(mode: Mode, label: Any) -> int:
    entries = mode.entries
    places = np.flatnonzero((pd.Index(entries) == label) | (entries.astype(str) == str(label)))
    if len(places) == 1:
        return int(places[0])
    if len(places):
        raise ValueError(f"{label!r} labels the slices {places[:5].tolist()}. Give at a position")
    if (
        isinstance(label, Integral)
        and entries.dtype.kind not in "iuf"
        and 0 <= int(label) < len(entries)
    ):
        return int(label)
    known = ", ".join(map(str, entries[:3]))
    raise ValueError(f"at must be a label along {mode.title}, such as {known}, not {label!r}")


def _label_axis(axis: Any, modes: list[Mode]) -> np.ndarray:
    """The places of a heat map's rows or columns, which run over all the `modes`."""
    first, size = modes[0], int(np.prod([len(mode.loadings) for mode in modes]))
    axis.set_label_text(" × ".join(text_of(mode.title) for mode in modes))
    places = None if modes[1:] else scale_of(first)
    if places is not None and places.dtype.kind in "iuf" and not spans_decades(places):
        return places
    if first.labels is not None and len(first.labels) <= _MOST_TICKS:
        each = size // len(first.labels)
        axis.set_ticks(np.arange(0, size, each) + (each - 1) / 2, [*map(text_of, first.labels)])
        axis.set_tick_params(labelsize="x-small", labelrotation=90 * (axis.axis_name == "x"))
    else:
        whole_numbers(axis)
    return np.arange(size)


def _draw_maps(canvas: Canvas, others: list[Mode], pictures: dict[str, np.ndarray]) -> None:
    *down, across = others
    known = np.concatenate(
        [pictures[name][np.isfinite(pictures[name])] for name in ("data", "model")]
    )
    reach, panels = np.nanmax(abs(pictures["residual"]), initial=0) or 1, canvas.panels(3)
    for axes, (name, cells) in zip(panels, pictures.items(), strict=True):
        x, y = _label_axis(axes.xaxis, [across]), _label_axis(axes.yaxis, down)
        colours, low, high = (
            ("RdBu_r", -reach, reach)
            if name == "residual"
            else ("viridis", known.min(), known.max())
        )
        mesh = axes.pcolormesh(
            np.sort(x),
            np.sort(y),
            cells.reshape(len(y), len(x))[np.ix_(y.argsort(), x.argsort())],
            cmap=_GREY_IF_MISSING[colours],
            vmin=low,
            vmax=high,
            rasterized=True,
        )
        axes.set_title(name, fontsize="medium")
        if down[1:] or scale_of(down[0]) is None:  # a list reads from the top
            axes.invert_yaxis()
        if name != "data":
            canvas.figure.colorbar(mesh, ax=axes)
            axes.set_ylabel("")
            axes.tick_params(labelleft=False)


def _draw_line(canvas: Canvas, mode: Mode, pictures: dict[str, np.ndarray]) -> None:
    (fit, left), (data, model, residual) = canvas.panels(2), map(np.ravel, pictures.values())
    if (places := scale_of(mode)) is None:
        fit.plot(model, data, ".", color=BLUE)
        fit.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
        left.plot(model, residual, ".", color=BLUE)
        fit.set(xlabel="model", ylabel="data")
        left.set_xlabel("model")
    else:
        x, order = set_scale(fit, mode, places), places.argsort()
        set_scale(left, mode, places)
        fit.plot(x, data, ".", color=BLUE, label="data")
        fit.plot(x[order], model[order], color=RED, label="model")
        fit.legend(frameon=False)
        left.plot(x, residual, ".", color=BLUE)
    left.axhline(0, color="0.6", linewidth=0.8)
    left.set_ylabel("residual")


def can_draw(model: Decomposition, mode: int) -> bool:
    """Whether the slices along a mode are small enough."""
    if isinstance(model, Parafac2Model):
        return mode == 0 and model._sizes.max() * model.shape[2] <= MOST_CELLS
    return math.prod(model.shape) <= MOST_CELLS * model.shape[mode]


def draw_residuals(
    model: Decomposition, x: Any, mask: Any, mode: int, place: int, ax: Any = None
) -> Figure:
    own, others = model._mode(mode), [model._mode(m) for m in range(len(model.shape)) if m != mode]
    if isinstance(model, Parafac2Model):
        rows, stop = others[0], int(model._sizes[: place + 1].sum())
        run = slice(stop - len(model.projections[place]), stop)
        others[0] = Mode(
            1, rows.name, None if rows.labels is None else rows.labels[run], rows.loadings[run]
        )
        source, model = rows_of(model, x, mask), model._as_matrix()
    else:
        source, run = data_of(model, x, mask), slice(place, place + 1)
    if source.shards.mode is not None:
        raise ValueError("a slice cannot be drawn if it is sharded")
    data, fitted = _data_slices(source, mode, run), _model_slices(model, mode, run)
    pictures = {"data": data, "model": fitted, "residual": data - fitted}
    if getattr(model, "deviance", None) is not None:
        halves = kl_div(data, fitted.clip(min=1e-12 * (fitted.max() or 1))).clip(min=0)
        pictures["residual"] = np.copysign(np.sqrt(2 * halves), pictures["residual"])
    if others[1:]:
        _draw_maps(canvas := Canvas(ax, (9, 3.3), 3), others, pictures)
    else:
        _draw_line(canvas := Canvas(ax, (8, 3), 2), others[0], pictures)
    return canvas.finished(f"{text_of(own.title)}: {text_of(own.entries[place])}")


def residuals(
    model: Any, x: Any, *, mode: int | str, at: Any, mask: Any = None, ax: Any = None
) -> Figure:
    """Draw one slice of the data, the model of it, and their difference.

    Residuals that look like noise mean that the model has found what there is. A pattern in them
    is a component that it lacks, or a fault. All three are in the data's own units. But a Poisson
    model's residuals are the signed roots of the cells' deviances, which do not grow with a count.

    Parameters
    ----------
    model : CPModel, TuckerModel, Parafac2Model, Consensus or NMF
        A fitted model.
    x : array or sparse tensor
        The data that it was fitted to. Of dense data on a disk, only the slice is read.
    mode : int or str
        The mode of the slice, by number or name. For PARAFAC2 it is 0.
    at : label
        The slice's label, as in the index of `diagnose`. Where the labels are no numbers, a
        number is a position. A slice may have up to 2²⁴ cells.
    mask : array of the shape of `x`, or "stored", default=None
        The fit's mask. Missing cells are grey.
    ax : matplotlib Axes, sequence of them, Figure or SubFigure, default=None
        Where to draw. One axes is divided among the panels. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        It has three heat maps, or for a row of a matrix two panels. Write it with `savefig`.

    See Also
    --------
    outliers : See which slices to look at.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 10, 2)))
    >>> figure = wf.plot.residuals(wf.cp(x, 1, random_state=0), x, mode=0, at=3)
    >>> [axes.get_title() for axes in figure.axes[:3]]
    ['data', 'model', 'residual']
    >>> figure.savefig("residuals.png")
    """
    model = decomposition_of(model, x)
    if not can_draw(model, mode := mode_of(mode, model.mode_names, "mode")):
        raise ValueError(
            "a slice cannot be drawn if it has over 2²⁴ cells, or is a row or a column of PARAFAC2"
        )
    return draw_residuals(model, x, mask, mode, _place_of(model._mode(mode), at), ax)
