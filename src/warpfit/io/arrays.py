"""Read and write users' arrays, in the format that a file's name says."""

import gzip
import zlib
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import scipy.io
import scipy.sparse

from warpfit.io import frostt, matrix_market, numpy_files

_TEXT_PARSERS = {".mtx": matrix_market.parse, ".tns": frostt.parse}


def _format_of(path: Path) -> tuple[str, bool]:
    """The extension, and whether .gz follows it."""
    zipped = path.suffix.lower() == ".gz"
    return (path.with_suffix("") if zipped else path).suffix.lower(), zipped


def read(path: str | PathLike[str], *, key: str | None = None) -> Any:
    """The array in a .npy, .npz, .mtx or .tns file: an ndarray, or a SciPy sparse array.

    The last two may be gzipped, with .gz after their names.

    `key` names an array in a .npz file. It may be left out if the file holds one array, only one
    array of numbers with two or more modes, or a matrix saved by `scipy.sparse.save_npz`.
    """
    path = Path(path)
    extension, zipped = _format_of(path)
    with path.open("rb") as file:
        try:
            if extension in (".npy", ".npz") and not zipped:
                return numpy_files.load(file, key)
            if extension not in _TEXT_PARSERS:
                raise ValueError(
                    "only .npy and .npz, .mtx, .tns, .mtx.gz and .tns.gz files are supported"
                )
            if key is not None:
                raise ValueError("it holds one unnamed array, so leave out the key")
            if not zipped and file.peek(2)[:2] == b"\x1f\x8b":
                raise ValueError("it is gzipped, so its name must end in .gz")
            opener = gzip.open if zipped else open
            with opener(path, "rt", encoding="utf-8-sig", errors="replace") as text:
                return _TEXT_PARSERS[extension](text)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"cannot read {path}: {error}") from None


def _write_matrix_market(file: Any, matrix: Any) -> None:
    scipy.io.mmwrite(file, matrix, symmetry="general")


def _write_zipped_matrix_market(file: BinaryIO, matrix: Any) -> None:
    with gzip.GzipFile("", "wb", 1, file) as zipped:  # higher levels are slow, and save little
        _write_matrix_market(zipped, matrix)


def sparse_writer(path: Path) -> Callable[[BinaryIO, Any], None]:
    writers = {
        (".npz", False): lambda file, matrix: scipy.sparse.save_npz(file, matrix, compressed=False),
        (".mtx", False): _write_matrix_market,
        (".mtx", True): _write_zipped_matrix_market,
    }
    if _format_of(path) not in writers:
        raise ValueError(f"cannot write {path}: the name must end in .npz, .mtx or .mtx.gz")
    return writers[_format_of(path)]
