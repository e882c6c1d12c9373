"""The arrays within other libraries' containers. Nothing here imports those libraries."""

import sys
from typing import Any, NamedTuple

import numpy as np
import scipy

Names = tuple[str | None, ...]
Labels = tuple[np.ndarray | None, ...]
# For each mode, or for none: what else is known of its slices, such as a patient's status.
Coords = tuple[dict[str, np.ndarray], ...]


class Labelled(NamedTuple):
    """Any array with its modes' names and labels. Unlike xarray, it may be sparse or on a disk."""

    values: Any
    names: Names
    labels: Labels
    coords: Coords = ()

    @classmethod
    def plain(cls, values: Any) -> "Labelled":
        return cls(values, (None,) * values.ndim, (None,) * values.ndim)

    def transposed(self) -> "Labelled":
        return Labelled(self.values.T, self.names[::-1], self.labels[::-1], self.coords[::-1])

    def as_array(self) -> Any:
        """An xarray if it is dense and has names or labels."""
        is_plain = not any(self.names) and all(part is None for part in self.labels)
        if is_plain or not isinstance(self.values, np.ndarray):
            return self.values
        from xarray import DataArray

        dims = [name or f"dim_{mode}" for mode, name in enumerate(self.names)]
        known = zip(dims, self.labels, strict=True)
        coords: dict[str, Any] = {dim: part for dim, part in known if part is not None}
        for dim, own in zip(dims, self.coords, strict=False):
            coords |= {name: (dim, values) for name, values in own.items() if name not in dims}
        return DataArray(self.values, coords, dims)


def is_instance(x: Any, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: a library that is not loaded made no objects."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def _from_pydata(x: Any, name: str) -> Any:
    if x.fill_value != 0:
        raise ValueError(
            f"the absent cells of {name} are {x.fill_value}, but must be 0. If they are missing, "
            "set its fill_value to 0, and pass mask='stored'"
        )
    entries = x.asformat("coo")
    return scipy.sparse.coo_array((entries.data, tuple(entries.coords)), entries.shape)


def unwrapped(x: Any, name: str) -> Any:
    """The NumPy, SciPy or HDF5 array in an AnnData, pydata or pyttb object. All else is left."""
    if isinstance(x, Labelled):
        return x.values
    if is_instance(x, "anndata", "AnnData"):
        if (values := x.X) is None:
            raise ValueError(f"{name} has no X. Set it, as in {name}.X = {name}.layers['counts']")
        return values.to_memory() if hasattr(values, "to_memory") else values  # backed and sparse
    if "sparse" in sys.modules and is_instance(x, "xarray", "DataArray"):
        return _from_pydata(x.data, name) if is_instance(x.data, "sparse", "SparseArray") else x
    if is_instance(x, "sparse", "SparseArray"):
        return _from_pydata(x, name)
    if is_instance(x, "pyttb", "sptensor"):
        places = np.asarray(x.subs, np.int64).reshape(-1, x.ndims).T
        return scipy.sparse.coo_array((x.vals.ravel(), tuple(places)), tuple(map(int, x.shape)))
    return x.data if is_instance(x, "pyttb", "tensor") else x
