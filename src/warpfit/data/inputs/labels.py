"""The names of a tensor's modes, and the labels along them."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from warpfit.data.inputs import checks
from warpfit.data.inputs.wrappers import Coords, Labelled, Labels, Names, is_instance


def _values(index: Any) -> np.ndarray:
    """xarray would give times with a zone as counts of nanoseconds."""
    has_zone = is_instance(index, "xarray", "DataArray") and getattr(index.dtype, "tz", None)
    return np.asarray(index.to_index() if has_zone else index)


def _plain(index: Any) -> np.ndarray:
    """Numbers and times stay as they are. All else is text, so that it can be saved."""
    values = _values(index)
    if values.dtype.kind in "biufmMU":
        return values.copy()
    if getattr(index, "inferred_type", None) == "string" and not index.hasnans:
        return values.astype(str)
    return np.array(
        [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values], dtype=str
    )


def _axes(x: Any, order: int) -> tuple[Names, Sequence[Any]]:
    if isinstance(x, Labelled):
        return x.names, x.labels
    if is_instance(x, "anndata", "AnnData"):
        return ("obs", "var"), (x.obs_names, x.var_names)
    if is_instance(x, "xarray", "DataArray"):
        return tuple(map(str, x.dims)), [*map({**x.coords}.get, x.dims)]
    if is_instance(x, "pandas", "DataFrame"):
        return tuple(None if axis.name is None else str(axis.name) for axis in x.axes), x.axes
    return (None,) * order, (None,) * order


def names_of(x: Any, order: int) -> Names:
    return _axes(x, order)[0]


def labels_along(x: Any, mode: int) -> np.ndarray | None:
    axes = _axes(x, 0)[1]
    return None if mode >= len(axes) or axes[mode] is None else _plain(axes[mode])


def labels_of(x: Any, order: int) -> tuple[Names, Labels]:
    """For each mode, its name and its labels, or None."""
    names = names_of(x, order)
    return names, tuple(labels_along(x, mode) for mode in range(len(names)))


def coordinate(column: Any) -> np.ndarray:
    """As `_plain`, but a missing text is empty."""
    values = _values(column)
    if values.dtype.kind != "O":
        return _plain(values)
    pandas = sys.modules["pandas"]  # which every container with coordinates has imported
    codes, distinct = pandas.factorize(values)
    if pandas.api.types.infer_dtype(distinct) in ("integer", "floating", "mixed-integer-float"):
        return np.append(distinct.astype(float), np.nan)[codes]
    return np.append(_plain(distinct), "")[codes]


def coords_of(x: Any) -> Coords:
    """An xarray's other coordinates, an AnnData's obs and var, or a MultiIndex's levels."""
    if isinstance(x, Labelled):
        return x.coords
    tables: list[Any] = []
    if is_instance(x, "anndata", "AnnData"):
        tables = [x.obs, x.var]
    elif is_instance(x, "xarray", "DataArray"):
        others = {name: c for name, c in x.coords.items() if name not in x.dims}
        tables = [{name: c for name, c in others.items() if c.dims == (dim,)} for dim in x.dims]
    elif is_instance(x, "pandas", "DataFrame"):
        tables = [a.to_frame(allow_duplicates=True) if a.nlevels > 1 else {} for a in x.axes]
    found = tuple({str(name): coordinate(c) for name, c in table.items()} for table in tables)
    return found if any(found) else ()


def made_unique(symbols: Sequence[str]) -> list[str]:
    """A repeated one gets -1, -2 and so on, as in AnnData."""
    names, taken, repeats = [], {*symbols}, Counter[str]()
    for symbol in symbols:
        name = symbol
        while repeats[symbol] and (name := f"{symbol}-{repeats[symbol]}") in taken:
            repeats[symbol] += 1
        repeats[symbol] += 1
        names.append(name)
        taken.add(name)
    return names


def default_axes(x: Any) -> list[int]:
    """Those of a DataFrame that pandas has numbered for want of labels."""
    axes = enumerate(x.axes if is_instance(x, "pandas", "DataFrame") else ())
    ranges = ((mode, axis) for mode, axis in axes if is_instance(axis, "pandas", "RangeIndex"))
    return [mode for mode, axis in ranges if (axis.start, axis.step) == (0, 1)]


def mode_of(mode: Any, names: Names, argument: str) -> int:
    """From a mode's number or its name."""
    if not isinstance(mode, str):
        return checks.mode_index(mode, len(names), argument)
    if names.count(mode) != 1:
        known = f"one of {[*filter(None, names)]} or " if any(names) else ""
        raise ValueError(
            f"{argument} must be {known}a mode from 0 to {len(names) - 1}, not {mode!r}"
        )
    return names.index(mode)


def mode_set(modes: Any, names: Names, argument: str) -> set[int]:
    if not isinstance(modes, Iterable) or isinstance(modes, str):
        raise TypeError(f"{argument} must be a list of modes, such as [0], not {modes!r}")
    return {mode_of(mode, names, f"each mode in {argument}") for mode in modes}


def mode_title(mode: int, names: Names) -> str:
    return repr(names[mode]) if names[mode] else f"mode {mode}"


def labelled_like(result: Any, template: Any, axes: list[int | str | None]) -> Any:
    """Wrap a product as xarray or pandas, if `template` is one.

    For each axis of `result`, `axes` has the template's axis that it still is, a name for a new
    axis, or None to keep only the name of the template's axis in that place.
    """
    if is_instance(template, "xarray", "DataArray"):
        dims = [
            axis if isinstance(axis, str) else template.dims[place if axis is None else axis]
            for place, axis in enumerate(axes)
        ]
        kept = {template.dims[axis] for axis in axes if isinstance(axis, int)}
        coords = {name: c for name, c in template.coords.items() if set(c.dims) <= kept}
        return sys.modules["xarray"].DataArray(result, coords, dims)
    if is_instance(template, "pandas", "DataFrame"):
        indexes = [template.axes[axis] if isinstance(axis, int) else None for axis in axes]
        return getattr(sys.modules["pandas"], "DataFrame" if axes[1:] else "Series")(
            result, *indexes
        )
    return result
