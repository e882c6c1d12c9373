"""MATLAB files before version 7.3. SciPy can crash on a damaged one, so a subprocess reads it."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from warpfit.data.inputs.disk_matrix import checked_sparse
from warpfit.io.checks import choose_key, require_memory, sparse_tensor
from warpfit.io.paths import parsing_as

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = {"double": "f8", "single": "f4", "logical": "?"} | {name: name for name in _INTEGERS}
KIND = "a MATLAB file"


def toolbox_tensor(fields: dict[str, Any]) -> Any:
    """From the fields of the Tensor Toolbox's `tensor` or `sptensor`."""
    shape = [*map(int, np.ravel(fields["size"]))]
    if "data" in fields:
        return fields["data"].reshape(shape, order="F")  # MATLAB drops last sizes of 1
    indices = np.reshape(fields["subs"], (-1, len(shape)))
    return sparse_tensor(indices, np.ravel(fields["vals"]).astype(float), shape)


def is_toolbox_tensor(fields: Any) -> bool:
    return {*fields} in (
        {"data", "size"},
        {"subs", "vals", "size"},
        {"subs", "vals", "size", "type"},
    )


def _nested_arrays(name: str, value: Any, key: str | None) -> dict[str, Any]:
    """The numeric arrays in a structure or an object, by their dotted names."""
    if scipy.sparse.issparse(value) or (type(value) is np.ndarray and value.dtype.kind in "biufc"):
        return {name: value}
    is_object = isinstance(value, scipy.io.matlab.MatlabObject)
    if not (is_object or type(value) is np.ndarray) or value.size != 1:
        return {}
    fields = {field: value[field].item() for field in value.dtype.names or ()}
    is_tensor = is_toolbox_tensor(fields) and (is_object or "subs" in fields)
    if is_tensor and not (key or "").startswith(f"{name}."):
        is_wanted = key in (None, name) and np.size(fields["size"]) > 1
        return {name: toolbox_tensor(fields)} if is_wanted else {}
    inner = (_nested_arrays(f"{name}.{field}", part, key) for field, part in fields.items())
    return {key: array for found in inner for key, array in found.items()}


def _variables(path: Path) -> dict[str, Any]:
    """A file for each variable. SciPy cannot list a file that has a string, table or datetime."""
    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 0:
            return {name: str(path) for name, *_ in scipy.io.whosmat(file)}
        found = scipy.io.matlab.varmats_from_mat(file)
    return {name: part for name, part in found if name not in ("", "None")}  # its names for those


def load(path: Path, key: str | None) -> Any:
    def variable(name: str) -> Any:
        with parsing_as(KIND):
            return scipy.io.loadmat(files.pop(name), variable_names=[name])[name]

    require_memory([path.stat().st_size], 1)
    with parsing_as(KIND):
        files = _variables(path)
        listed = {entry for file in {*files.values()} for entry in scipy.io.whosmat(file)}
    shapes, kinds, fields = {}, {}, dict[str, Any]()
    for name, shape, kind in sorted(listed):
        if kind in [*TYPES, "sparse"]:
            shapes[name], kinds[name] = shape, kind
        elif kind in ("struct", "object"):
            fields |= _nested_arrays(name, variable(name), key)
    key = choose_key(shapes | {name: array.shape for name, array in fields.items()}, key)
    if kinds.get(key) in TYPES.keys() - {"logical"}:  # a logical array may be sparse
        require_memory(shapes[key], 2 * np.dtype(TYPES[kinds[key]]).itemsize)  # in both processes
    values = fields[key] if key in fields else variable(key)
    if scipy.sparse.issparse(values):
        return checked_sparse(values)
    # MATLAB stores whole numbers in the narrowest type that holds them.
    kind = kinds.get(key, "single" if values.dtype == np.float32 else "double")
    return values if values.dtype.kind == "c" else values.astype(TYPES[kind], copy=False)
