"""Read the array in a user's file."""

from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.lib.npyio import NpzFile

_DAMAGED = (ValueError, EOFError, BadZipFile, ZlibError, TokenError)


def read(path: str | PathLike[str], *, key: str | None = None) -> Any:
    """The array in a .npy or .npz file.

    `key` names an array in a .npz file. It may be left out if the file holds one array, or only
    one array of numbers with two or more modes.
    """
    path = Path(path)
    with path.open("rb") as file:
        if path.suffix.lower() not in (".npy", ".npz"):
            raise ValueError(f"cannot read {path}: only .npy and .npz files are supported")
        try:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, NpzFile):
                if not isinstance(array := _choose(content, key), np.ndarray):
                    raise ValueError("it is a zip file of something else")
                return array
            if key is not None:
                raise LookupError("it holds one unnamed array, so leave out the key")
            return content
        except LookupError as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        except _DAMAGED as error:
            # NumPy takes any file that it does not know for a pickle, and suggests loading it.
            cause = str(error).partition(". ")[0]
            raise ValueError(
                f"cannot read {path}: it is damaged, or is not an array of numbers saved by "
                f"numpy.save or numpy.savez ({cause})"
            ) from None


def _choose(archive: NpzFile, key: str | None) -> np.ndarray:
    if key is not None:
        if key not in archive.files:
            raise LookupError(f"it has no array {key!r}. Its keys are {archive.files}")
        return archive[key]
    if len(archive.files) == 1:
        return archive[archive.files[0]]
    tensors = [array for name in archive.files if (array := _tensor(archive, name)) is not None]
    if len(tensors) != 1:
        raise LookupError(f"choose an array with --key or key=. Its keys are {archive.files}")
    return tensors[0]


def _tensor(archive: NpzFile, name: str) -> np.ndarray | None:
    try:
        array = np.asarray(archive[name])
    except ValueError:  # pickled objects, such as labels saved from pandas
        return None
    return array if array.ndim >= 2 and array.dtype.kind in "biufc" else None
