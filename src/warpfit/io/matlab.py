"""MATLAB's files. From version 7.3 they are HDF5, with the axes reversed."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from warpfit.data.labels import Labelled
from warpfit.io import hdf5
from warpfit.io.contents import checked_sparse, chosen_key, require_memory

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {"double": "f8", "single": "f4", "logical": "?"} | {name: name for name in _INTEGERS}


def _from_scipy(read: Any, path: Path, **options: Any) -> Any:
    try:
        with path.open("rb") as file:
            return read(file, **options)
    except MemoryError:
        raise
    except Exception as error:  # SciPy's reader fails in many ways on a damaged file
        raise ValueError(f"it is damaged, or is not a MATLAB file ({error})") from None


def _fields(name: str, value: Any) -> dict[str, Any]:
    """The numeric arrays within a structure, by their dotted names."""
    if scipy.sparse.issparse(value) or value.dtype.kind in "biufc":
        return {name: value}
    names = value.dtype.names if value.size == 1 else None
    inner = (_fields(f"{name}.{field}", value[field].item()) for field in names or ())
    return {key: array for found in inner for key, array in found.items()}


def _older(path: Path, key: str | None) -> Any:
    def variable(name: str) -> Any:
        return _from_scipy(scipy.io.loadmat, path, variable_names=[name])[name]

    shapes, kinds = {}, {}
    fields: dict[str, Any] = {}
    for name, shape, kind in _from_scipy(scipy.io.whosmat, path):
        if kind in [*_TYPES, "sparse"]:
            shapes[name], kinds[name] = shape, kind
        elif kind == "struct":
            fields |= _fields(name, variable(name))
    key = chosen_key(shapes | {name: array.shape for name, array in fields.items()}, key)
    if kinds.get(key) in _TYPES.keys() - {"logical"}:  # a logical array may be sparse
        require_memory(shapes[key], np.dtype(_TYPES[kinds[key]]).itemsize)
    values = fields[key] if key in fields else variable(key)
    if scipy.sparse.issparse(values):
        return checked_sparse(values)
    # MATLAB stores whole numbers in the narrowest type that holds them.
    kind = kinds.get(key, "single" if values.dtype == np.float32 else "double")
    return values if values.dtype.kind == "c" else values.astype(_TYPES[kind], copy=False)


def _numbers(dataset: h5py.Dataset) -> np.ndarray:
    values = hdf5.whole(dataset)
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, h5py.Dataset):
        return node.shape[::-1]
    return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1


def _version_7_3(path: Path, key: str | None, lazy: bool) -> Any:
    with hdf5.opened(path) as file:
        numeric = {
            name.replace("/", "."): node
            for name, node in hdf5.nodes(file).items()
            if hdf5.attribute(node, "MATLAB_class") in _TYPES
            and not (name.startswith("#") or "MATLAB_empty" in node.attrs)
        }
        node = numeric[chosen_key({name: _shape(node) for name, node in numeric.items()}, key)]
        if isinstance(node, h5py.Dataset):
            return (_numbers(node) if node.dtype.names else hdf5.numbers(node, lazy)).T
        if "data" not in node:
            return scipy.sparse.csc_array(_shape(node))
        places = (hdf5.whole(node[name]).astype(np.int64) for name in ("ir", "jc"))
        return checked_sparse(
            scipy.sparse.csc_array((_numbers(node["data"]), *places), _shape(node))
        )


def load(path: Path, key: str | None, lazy: bool) -> Labelled:
    is_hdf5 = _from_scipy(scipy.io.matlab.matfile_version, path)[0] == 2
    return Labelled.plain(_version_7_3(path, key, lazy) if is_hdf5 else _older(path, key))
