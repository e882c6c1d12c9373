"""MATLAB's files. From version 7.3 they are HDF5, with the axes reversed."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from warpfit.data.inputs.disk_matrix import checked_sparse
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import choose_key
from warpfit.io.formats import hdf5, matlab_5
from warpfit.io.paths import ReadOptions, parsing_as
from warpfit.runtime.subprocesses import call_in_subprocess


def _numbers(dataset: h5py.Dataset) -> np.ndarray:
    if "MATLAB_empty" in dataset.attrs:  # it holds its sizes
        return np.empty(0)
    values = hdf5.read_dataset(dataset)
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _is_toolbox_tensor(node: Any) -> bool:
    kind = hdf5.attribute(node, "MATLAB_class")
    is_group = isinstance(node, h5py.Group)
    return is_group and kind in ("tensor", "sptensor") and matlab_5.is_toolbox_tensor(node)


def _shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, h5py.Dataset):
        return node.shape[::-1]
    if _is_toolbox_tensor(node):
        return tuple(map(int, hdf5.read_dataset(node["size"]).ravel()))
    return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1


def _version_7_3(path: Path, key: str | None, lazy: bool) -> Any:
    with hdf5.open_file(path) as file:
        numeric = {
            name.replace("/", "."): node
            for name, node in hdf5.nodes(file).items()
            if (hdf5.attribute(node, "MATLAB_class") in matlab_5.TYPES or _is_toolbox_tensor(node))
            and not (name.startswith("#") or "MATLAB_empty" in node.attrs)
            and (name.replace("/", ".") == key or not _is_toolbox_tensor(node.parent))
        }
        node = numeric[choose_key({name: _shape(node) for name, node in numeric.items()}, key)]
        if isinstance(node, h5py.Dataset):
            return (_numbers(node) if node.dtype.names else hdf5.read_array(node, lazy)).T
        if _is_toolbox_tensor(node):
            return matlab_5.toolbox_tensor({name: _numbers(part).T for name, part in node.items()})
        if "data" not in node:
            return scipy.sparse.csc_array(_shape(node))
        places = (hdf5.read_dataset(node[name]).astype(np.int64) for name in ("ir", "jc"))
        return checked_sparse(
            scipy.sparse.csc_array((_numbers(node["data"]), *places), _shape(node))
        )


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    with parsing_as(matlab_5.KIND), path.open("rb") as file:
        is_hdf5 = scipy.io.matlab.matfile_version(file)[0] == 2
    if is_hdf5:
        return Labelled.plain(_version_7_3(path, options.key, lazy))
    try:
        return Labelled.plain(call_in_subprocess(matlab_5.load, path.absolute(), options.key))
    except ChildProcessError as error:
        raise ValueError(f"it is damaged: SciPy's reader {error}") from None
