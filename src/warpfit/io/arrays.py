"""Read and write users' arrays, in the format that a file's name says."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import scipy  # which loads each submodule when it is first used

from warpfit.data.labels import Labelled
from warpfit.io import numpy_files
from warpfit.io.table import Table

_TEXT_PARSERS = {".mtx": "matrix_market", ".tns": "frostt"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_BINARY_READERS = {".mat": "matlab", ".h5": "hdf5", ".hdf5": "hdf5", ".h5ad": "hdf5"}


def _format_of(path: Path) -> tuple[str, bool]:
    """The extension, and whether .gz follows it."""
    zipped = path.suffix.lower() == ".gz"
    return (path.with_suffix("") if zipped else path).suffix.lower(), zipped


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Errors name the file."""
    with path.open("rb") as file:
        start = file.read(2)
    try:
        if not start:
            raise ValueError("it is empty")
        if start == b"\x1f\x8b" and not _format_of(path)[1]:
            raise ValueError("it is gzipped, so its name must end in .gz")
        yield
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"cannot read {path}: {str(error) or 'the memory is full'}") from None


def _opened(path: Path, **options: str) -> Any:
    opener: Any = gzip.open if _format_of(path)[1] else open
    return opener(path, "rt", encoding="utf-8-sig", **options)


@contextmanager
def reading_table(path: Path, sep: str | None, decimal: str) -> Iterator[Table]:
    """Errors within the block name the file too."""
    with _reading(path):
        if (usual := _SEPARATORS.get(_format_of(path)[0])) is None:
            raise ValueError("a table's name must end in .csv or .tsv. Save it as CSV")
        with _opened(path, newline="") as text:
            table = Table(text, usual if sep is None else sep, decimal)
        yield table


def read_labelled(
    path: Path,
    key: str | None = None,
    modes: Sequence[str] | None = None,
    value: str | None = None,
    sep: str | None = None,
    decimal: str = ".",
    *,
    lazy: bool = False,
) -> Labelled:
    """If `lazy`, a dense array in a .npy or HDF5 file is left on the disk."""
    extension, zipped = _format_of(path)
    if extension in _SEPARATORS and key is None:
        from warpfit.io import table_arrays  # pandas is slow to import

        with reading_table(path, sep, decimal) as table:
            if modes is None and value is None:
                return table_arrays.matrix(table)
            return table_arrays.long(table, modes, value)
    with _reading(path):
        if extension not in _SEPARATORS and (modes or value or sep or decimal != "."):
            raise ValueError("modes, value, sep and decimal are only for .csv and .tsv files")
        if extension in (".npy", ".npz") and not zipped:
            with path.open("rb") as file:
                return Labelled.plain(numpy_files.load(file, key, lazy))
        if extension in _BINARY_READERS and not zipped:
            return import_module(f"warpfit.io.{_BINARY_READERS[extension]}").load(path, key, lazy)
        if extension not in _TEXT_PARSERS | _SEPARATORS:
            raise ValueError(
                "only .npy, .npz, .mat, .h5, .hdf5 and .h5ad files are supported, and .csv, .tsv, "
                ".mtx and .tns with or without .gz"
            )
        if key is not None:
            raise ValueError("it holds one unnamed array, so leave out the key")
        with _opened(path, errors="replace") as text:
            parser = import_module(f"warpfit.io.{_TEXT_PARSERS[extension]}")
            return Labelled.plain(parser.parse(text))


def read(
    path: str | PathLike[str],
    *,
    key: str | None = None,
    modes: Sequence[str] | None = None,
    value: str | None = None,
    sep: str | None = None,
    decimal: str = ".",
) -> Any:
    """The array in a file: an ndarray, a SciPy sparse array, or an xarray if it has labels.

    It reads .npy, .npz, .mat, .h5, .hdf5, .h5ad, .mtx, .tns, .csv and .tsv. See docs/files.md.

    Args:
        key: which array, if the file has several that could be meant.
        modes, value: the columns of a long table, which has a row for each cell. Without them a
            table is a matrix, with labels in its first row and column.
        sep, decimal: a table's separator and decimal mark, such as ";" and ",".
    """
    return read_labelled(Path(path), key, modes, value, sep, decimal).as_array()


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
