"""HDF5 files, and the matrix and names in AnnData's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse

from warpfit.data.inputs.disk import left_on_disk
from warpfit.data.inputs.disk_matrix import DiskMatrix, checked_sparse
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import choose_key, require_memory
from warpfit.io.paths import ReadOptions
from warpfit.runtime.warning import warn

_CF_ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset")


@contextmanager
def open_file(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, LookupError, RuntimeError, TypeError, AttributeError) as error:
        raise ValueError(
            f"it is damaged, is not HDF5, or needs a filter that h5py lacks ({error})"
        ) from None


def read_dataset(dataset: h5py.Dataset) -> np.ndarray:
    require_memory(dataset.shape, dataset.dtype.itemsize)
    return np.asarray(dataset[()])


def read_strings(dataset: h5py.Dataset) -> list[str]:
    return _decoded(read_dataset(dataset))


def _decoded(names: np.ndarray) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _reopened(node: Any) -> Any:
    """Opened anew, the file stays open for as long as the array is in use.

    After a link to another file, the node's name may be that of something else there.
    """
    return h5py.File(node.file.filename, "r")[node.ref]


def read_array(dataset: h5py.Dataset, lazy: bool) -> Any:
    if lazy and dataset.ndim > 1 and dataset.size:
        return left_on_disk(_reopened(dataset))
    return read_dataset(dataset)


def attribute(node: Any, *names: str) -> Any:
    """The first of `names` that it has, with bytes as text."""
    found = next((node.attrs[name] for name in names if name in node.attrs), None)
    return found.decode() if isinstance(found, bytes) else found


def nodes(file: h5py.File) -> dict[str, Any]:
    found: dict[str, Any] = {}
    file.visititems(found.__setitem__)
    return found


def _sparse_format(node: Any) -> str | None:
    kind = str(attribute(node, "encoding-type", "h5sparse_format")).removesuffix("_matrix")
    return kind if kind in ("csr", "csc") else None


def _shape(node: Any) -> tuple[int, ...] | None:
    """None unless it is an array of numbers."""
    if isinstance(node, h5py.Dataset):
        return node.shape if node.dtype.kind in "biufc" else None
    if not _sparse_format(node):
        return None
    return tuple(map(int, attribute(node, "shape", "h5sparse_shape")))


def _array(node: Any, lazy: bool) -> Any:
    if isinstance(node, h5py.Dataset):
        if codes := [name for name in _CF_ATTRIBUTES if name in node.attrs]:
            warn(f"{node.name} has the attributes {codes}, which are not applied")
        if node.is_virtual:
            warn(f"{node.name} is virtual: an absent source reads as zeros")
        return read_array(node, lazy)
    if lazy and node["data"].dtype.kind in "biuf":
        require_memory(node["indptr"].shape, 8)
        return DiskMatrix.of(_reopened(node), str(_sparse_format(node)), _shape(node))
    parts = tuple(read_dataset(node[name]) for name in ("data", "indices", "indptr"))
    sparse_array = getattr(scipy.sparse, f"{_sparse_format(node)}_array")
    return checked_sparse(sparse_array(parts, _shape(node)))


def _column(node: Any) -> np.ndarray:
    """A column of AnnData's `obs` or `var`, with categories decoded."""
    if isinstance(node, h5py.Dataset):
        if "categories" not in node.attrs:
            return read_dataset(node)
        categories, codes = node.file[node.attrs["categories"]], node  # as version 0.7 has them
    elif "values" in node:
        return read_dataset(node["values"])
    else:
        categories, codes = node["categories"], node["codes"]
    values = np.append(_column(categories).astype(object), "nan")  # the code -1 is missing
    return values[read_dataset(codes)]


def _names(table: Any, count: int) -> np.ndarray | None:
    """The index of AnnData's `obs` or `var`."""
    if table is None:
        return None
    if isinstance(table, h5py.Dataset):  # before version 0.7, an array of records
        names = read_dataset(table)["index"]
    else:
        names = _column(table[attribute(table, "_index")])
    if len(names) != count:
        raise ValueError(f"{table.name} has {len(names)} names, but the matrix has {count}")
    return np.array(_decoded(names), str)


def obs_column(path: Path, name: str) -> tuple[list[str], list[str]]:
    """As text, with "nan" where a value is missing; and its other values in their own order."""
    with open_file(path) as file:
        table = file["obs"]
        is_records = isinstance(table, h5py.Dataset)
        columns = table.dtype.names if is_records else _decoded(table.attrs["column-order"])
        if name not in columns:
            raise ValueError(f"its obs has no column {name!r}, only {[*columns]}")
        values = read_dataset(table)[name] if is_records else _column(table[name])
        parts = {} if is_records or isinstance(table[name], h5py.Dataset) else table[name]
        sortable = _decoded(values) if values.dtype.hasobject else values
        order = _column(parts["categories"]) if "categories" in parts else np.unique(sortable)
        texts = np.array(_decoded(values), object)
        if "mask" in parts:
            texts[read_dataset(parts["mask"])] = "nan"
        return [*texts], [text for text in _decoded(order) if text != "nan"]


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    key, is_anndata = options.key, path.suffix.lower() == ".h5ad"
    with open_file(path) as file:
        linked = {key.strip("/"): file[key]} if key and key in file else {}
        found = {name: _shape(node) for name, node in (nodes(file) | linked).items()}
        shapes = {name: shape for name, shape in found.items() if shape is not None}
        key = choose_key(shapes, key.strip("/") if key else "X" if is_anndata else None)
        values = _array(file[key], lazy)
        tables = {"X": "var", "layers": "var", "raw": "raw/var", "raw.X": "raw.var"}
        genes = tables.get(key.partition("/")[0])
        if not (is_anndata and genes and values.ndim == 2):
            return Labelled.plain(values)
        labels = tuple(map(_names, (file.get("obs"), file.get(genes)), values.shape))
        return Labelled(values, ("obs", "var"), labels)
