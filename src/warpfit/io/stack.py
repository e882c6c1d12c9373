"""Several files of one shape as a tensor, with the files along its first mode."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import scipy

from warpfit.data.inputs.alignment import aligned
from warpfit.data.inputs.arrays import is_sparse_of
from warpfit.data.inputs.wrappers import Labelled, unwrapped
from warpfit.io.checks import require_memory
from warpfit.io.paths import uncompressed


def labels_of_files(paths: Sequence[Path]) -> np.ndarray:
    """The shortest form of the paths that tells them apart."""
    for form in (lambda path: uncompressed(path).stem, lambda path: path.name, Path.as_posix):
        if len({*(labels := [*map(form, paths)])}) == len(paths):
            return np.array(labels)
    raise ValueError(f"{max(paths, key=paths.count)} is given twice")


def stacked(paths: Sequence[Path], read: Callable[[Path], Labelled]) -> Labelled:
    """Each file is put in the order of the first one's labels."""
    if not paths:
        raise ValueError("there are no files to read")
    labels, first = labels_of_files(paths), read(paths[0])
    shape, is_sparse = (len(paths), *first.values.shape), is_sparse_of(first.values, "scipy.sparse")
    if not is_sparse:
        require_memory(shape, 2 * first.values.itemsize)
    parts = [first.values]
    for path in paths[1:]:
        own = read(path)
        if is_sparse_of(own.values, "scipy.sparse") != is_sparse:
            raise ValueError(f"of {paths[0]} and {path} only one is sparse. Save them alike")
        subject = f"{path}, beside {paths[0]},"
        parts.append(unwrapped(aligned(own, (first.names, first.labels), subject), subject))
        if parts[-1].shape != shape[1:]:
            raise ValueError(f"{path} has shape {parts[-1].shape}, but {paths[0]} has {shape[1:]}")
    if is_sparse:
        parts = [part.tocoo() for part in parts]
        places = [np.repeat(range(len(parts)), [part.nnz for part in parts])]
        places += map(np.concatenate, zip(*(part.coords for part in parts), strict=True))
        entries = np.concatenate([part.data for part in parts])
        values = scipy.sparse.coo_array((entries, tuple(places)), shape)
    else:
        values = np.stack(parts)
    name = "file" if "file" not in first.names else "file 2"
    coords = ({}, *first.coords) if first.coords else ()
    return Labelled(values, (name, *first.names), (labels, *first.labels), coords)
