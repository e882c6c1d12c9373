"""The .npy and .npz files of NumPy and SciPy."""

from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
import scipy
from numpy.lib.format import MAGIC_PREFIX
from numpy.lib.npyio import NpzFile

from warpfit.data.inputs.disk_matrix import checked_sparse
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import require_memory
from warpfit.io.paths import ReadOptions

_DAMAGED = (ValueError, EOFError, OSError, RuntimeError, BadZipFile, ZlibError)
_BAD_HEADER = (TokenError, SyntaxError, TypeError)


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    with path.open("rb") as file:
        is_plain = file.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX
        file.seek(0)
        if is_plain and not lazy:
            require_memory([path.stat().st_size], 1, ". Map it with numpy.load(path, 'r')")
        return Labelled.plain(_array(file, options.key, is_plain and lazy))


def _member(archive: NpzFile, name: str) -> Any:
    assert archive.zip is not None
    sizes = {entry.filename: entry.file_size for entry in archive.zip.infolist()}
    require_memory([sizes.get(f"{name}.npy", 0)], 1)
    return archive[name]


def _array(file: BinaryIO, key: str | None, mapped: bool) -> Any:
    try:
        content = np.load(file.name, "r") if mapped else np.load(file, allow_pickle=False)
        if not isinstance(content, NpzFile):
            if key is not None:
                raise LookupError("it holds one unnamed array, so leave out the key")
            return content
        if key is not None or not {"format", "shape", "data"} <= {*content.files}:
            if not isinstance(array := _choose(content, key), np.ndarray):
                raise ValueError("it is a zip file of something else")
            return array
    except LookupError as error:
        raise ValueError(error) from None
    except (*_DAMAGED, *_BAD_HEADER) as error:
        # NumPy takes any file that it does not know for a pickle, and suggests loading it.
        cause = str(error).partition(". ")[0]
        raise ValueError(
            "it is damaged, or is not an array of numbers saved by numpy.save or numpy.savez "
            f"({cause})"
        ) from None
    file.seek(0)
    return _sparse(file)


def _sparse(file: BinaryIO) -> Any:
    try:
        return checked_sparse(scipy.sparse.load_npz(file))
    except (*_DAMAGED, *_BAD_HEADER, KeyError, AttributeError) as error:
        raise ValueError(f"its sparse matrix is damaged ({error})") from None


def _choose(archive: NpzFile, key: str | None) -> np.ndarray:
    if key is not None:
        if key not in archive.files:
            raise LookupError(f"it has no array {key!r}. Its keys are {archive.files}")
        return _member(archive, key)
    if len(archive.files) == 1:
        return _member(archive, archive.files[0])
    tensors = [array for name in archive.files if (array := _tensor(archive, name)) is not None]
    if len(tensors) != 1:
        raise LookupError(
            "it holds several arrays: choose one with --key or key=, or save it alone. "
            f"Its keys are {archive.files}"
        )
    return tensors[0]


def _tensor(archive: NpzFile, name: str) -> np.ndarray | None:
    try:
        array = np.asarray(_member(archive, name))
    except ValueError:  # pickled objects, such as labels saved from pandas
        return None
    return array if array.ndim >= 2 and array.dtype.kind in "biufc" else None
