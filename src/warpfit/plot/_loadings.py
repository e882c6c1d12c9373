"""The ways to draw one mode's loadings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from warpfit.analysis.mode_kinds import is_grouping, spans_decades
from warpfit.decomposition.mode import Mode
from warpfit.plot._canvas import COLOURS, LEADER, MARKERS, colour_of, dates, text_of, whole_numbers

_MOST_MARKED, _MOST_VECTOR_POINTS = 25, 2000
_TOP, _MOST_PROFILES = 6, 60


def _zero_line(axes: Axes) -> None:
    axes.axhline(0, color="0.8", linewidth=0.6, zorder=0)


def set_scale(axes: Axes, mode: Mode, places: np.ndarray) -> np.ndarray:
    """Label the x axis. It returns the places as Matplotlib takes them."""
    title = text_of(mode.title)
    if places.dtype.kind == "m":
        places, title = places / np.timedelta64(1, "h"), f"{title}, hours"
    elif places.dtype.kind == "M":
        axes.xaxis_date()
        dates(axes.xaxis)
    if spans_decades(places) and places.all():
        axes.set_xscale("log")
    elif spans_decades(places):
        axes.set_xscale("symlog", linthresh=places[places > 0].min(), linscale=0.7)
    elif places.dtype.kind in "iu":
        whole_numbers(axes.xaxis)
    axes.set_xlabel(title)
    return places


def draw_curves(
    axes: Axes, mode: Mode, places: np.ndarray, captions: Mapping[int, str], **style: Any
) -> None:
    order, places = places.argsort(), set_scale(axes, mode, places)
    for k, caption in captions.items():
        marker = MARKERS[k % len(MARKERS)] * (len(places) <= _MOST_MARKED)
        own: dict[str, Any] = {
            "color": colour_of(k),
            "marker": marker,
            "ls": ":" if k >= len(COLOURS) else "-",
        }
        axes.plot(places[order], mode.loadings[order, k], ms=4, label=caption, **own | style)
    _zero_line(axes)


def draw_profiles(
    axes: Axes, mode: Mode, profiles: list[tuple[np.ndarray, np.ndarray]], k: int
) -> None:
    """A curve for each of PARAFAC2's slices, or for an even sample of them."""
    for places, loadings in (shown := profiles[:: math.ceil(len(profiles) / _MOST_PROFILES)]):
        order, opacity = places.argsort(), max(len(shown) ** -0.4, 0.25)
        axes.plot(places[order], loadings[order, k], color=colour_of(k), lw=0.9, alpha=opacity)
    _zero_line(axes)
    axes.set_xlabel(f"{text_of(mode.title)}, in each slice")


def draw_bars(axes: Axes, mode: Mode, k: int, by: str | None, *, labelled: bool) -> None:
    """One for each slice, from the top down, and together by a coordinate."""
    names, order = [*map(text_of, mode.entries)], np.arange(len(mode.loadings))
    if by is not None:
        groups, codes = groups_in(mode.coords[by])
        names = [f"{name} · {groups[code]}" for name, code in zip(names, codes, strict=True)]
        order = codes.argsort(kind="stable")
        for gap in np.flatnonzero(np.diff(codes[order])):
            axes.axhline(gap + 0.5, color="0.8", linewidth=0.6)
    axes.barh(range(len(order)), mode.loadings[order, k], color=colour_of(k))
    axes.axvline(0, color="0.5", linewidth=0.6)
    axes.set_yticks(range(len(order)), [names[i] for i in order], fontsize="small")
    axes.set_ylim(len(order) - 0.4, -0.6)
    axes.tick_params("y", length=0, labelleft=labelled)
    axes.locator_params("x", nbins=3)
    axes.spines["left"].set_visible(False)
    axes.set_ylabel(text_of(mode.title) * labelled)


def _points(axes: Axes, x: np.ndarray, y: np.ndarray, k: int, **style: Any) -> None:
    style = {"ms": 3, "alpha": 0.6, "rasterized": len(x) > _MOST_VECTOR_POINTS} | style
    axes.plot(x, y, "o", color=colour_of(k), markeredgewidth=0, **style)


def draw_ranked(axes: Axes, mode: Mode, k: int) -> None:
    """A point for each slice, from the highest loading to the lowest, and names on the largest."""
    order = np.argsort(-mode.loadings[:, k], kind="stable")
    values, ranks = mode.loadings[order, k], np.arange(1, len(order) + 1)
    top = np.argsort(-abs(values), kind="stable")[:_TOP]
    _points(axes, ranks, values, k)
    _points(axes, ranks[top], values[top], k, ms=5, alpha=1, rasterized=False)
    for sign, across, start, align in [(1, 0.98, 0.96, "right"), (-1, 0.03, 0.05, "left")]:
        for line, place in enumerate(top[sign * values[top] > 0]):
            axes.annotate(
                text_of(mode.entries[order[place]]),
                (ranks[place], values[place]),
                (across, start - sign * 0.09 * line),
                textcoords="axes fraction",
                arrowprops=LEADER | {"relpos": (sign < 0, 0.5)},
                ha=align,
                va="center",
                fontsize="small",
                in_layout=False,
            )
    _zero_line(axes)
    axes.locator_params("x", nbins=4)
    axes.set_xlabel(f"{text_of(mode.title)}, by loading")


def draw_in_place(axes: Axes, mode: Mode, k: int) -> None:
    """A point for each slice, for those with no names, whose order is all that is known."""
    places = np.arange(len(mode.loadings))
    _points(axes, places, mode.loadings[:, k], k, ms=3 if len(places) > 100 else 5)
    _zero_line(axes)
    whole_numbers(axes.xaxis)
    axes.set_xlabel(text_of(mode.title))


def groups_in(values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Text keeps its order of first appearance, which is often that of a design."""
    distinct, firsts, codes = np.unique(values, return_index=True, return_inverse=True)
    order = firsts.argsort() if values.dtype.kind == "U" else np.arange(len(distinct))
    return [
        text_of(value) if value == value and str(value) else "none" for value in distinct[order]
    ], order.argsort()[codes]


def draw_by(axes: Axes, mode: Mode, k: int, by: str) -> None:
    """Each slice as a point: in its group, with the median marked, or against a number."""
    values, loadings, name = mode.coords[by], mode.loadings[:, k], text_of(by)
    if values.dtype.kind in "iufM" and not is_grouping(values):
        _points(axes, values, loadings, k, ms=4)
        if unknown := np.count_nonzero(values != values):
            name += f" ({unknown:,} unknown)"
        if values.dtype.kind == "M":
            dates(axes.xaxis)
    else:
        groups, codes = groups_in(values)
        jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(codes))
        _points(axes, codes + jitter, loadings, k, ms=3 if len(codes) > 100 else 5)
        medians, places = (
            [np.median(loadings[codes == g]) for g in range(len(groups))],
            np.arange(len(groups)),
        )
        axes.hlines(medians, places - 0.35, places + 0.35, "black", linewidth=1.2, zorder=3)
        tilt: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(
            places,
            groups,
            fontsize="small",
            **tilt if len(groups) * max(map(len, groups)) > 20 else {},
        )
    _zero_line(axes)
    axes.set_xlabel(f"{text_of(mode.title)}, by {name}")
