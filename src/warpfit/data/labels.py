"""The names of a tensor's modes, and the labels along them."""

import sys
from typing import Any

import numpy as np

from warpfit.data.arrays import is_instance

Names = tuple[str | None, ...]
Labels = tuple[np.ndarray | None, ...]


def _plain(index: Any) -> np.ndarray:
    """Numbers and times stay as they are. All else is text, so that it can be saved."""
    values = np.asarray(index)
    if values.dtype.kind in "biufmM":
        return values.copy()
    return np.array(
        [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values], dtype=str
    )


def labels_of(x: Any, order: int) -> tuple[Names, Labels]:
    """For each mode, its name and its labels, or None."""
    if is_instance(x, "xarray", "DataArray"):
        labels = [_plain(x.coords[dim]) if dim in x.coords else None for dim in x.dims]
        return tuple(map(str, x.dims)), tuple(labels)
    if is_instance(x, "pandas", "DataFrame"):
        names = [None if axis.name is None else str(axis.name) for axis in x.axes]
        return tuple(names), tuple(map(_plain, x.axes))
    return (None,) * order, (None,) * order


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
