"""Read and write users' arrays, in the format that a file's name says."""

import gzip
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import scipy  # which loads each submodule when it is first used

from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.paths import Options, as_text, extension_of, is_compressed, reading
from warpfit.io.stack import stacked
from warpfit.runtime.warning import keeping_filters

if TYPE_CHECKING:
    from warpfit.io.tables.table import Numeric, Table

# The module in `formats` for each extension, or else the kind of table. Only the one in use is
# imported.
_BINARY = {
    "numpy_files": ".npy .npz",
    "matlab": ".mat",
    "hdf5": ".h5 .hdf5 .h5ad",
    "netcdf": ".nc .nc4 .cdf",
    "workbook": ".xlsx .xlsm",
    "parquet": ".parquet .pq",
}
_TEXT = {
    "delimited": ".csv .tsv .tab .txt .dat",
    "matrix_market": ".mtx",
    "tensor_text": ".tns",
    "gct": ".gct",
    "libsvm": ".libsvm .svm .svmlight",
}
_FORMATS = {end: kind for kind, ends in (_BINARY | _TEXT).items() for end in ends.split()}
_TABLES = ("delimited", "workbook", "parquet")
_THROUGH_PANDAS = (*_TABLES, "gct", "netcdf", "libsvm")  # which change the warning filters
# These have no extension of their own, so their first lines tell.
_STARTS = {
    "tensor_text": re.compile(r"\s*(sp)?tensor *\n *\d+ *\n"),
    "libsvm": re.compile(r"(#.*\n)*([-+\d.e]+ *\n)*[-+\d.e]+([ \t]+(qid|\d+):[-+\d.e]+)+\s", re.I),
}
_START = 4096  # characters


def _format_of(path: Path, options: Options) -> str:
    if path.is_dir():
        return "tenx"
    kind = _FORMATS.get(extension := extension_of(path))
    if kind is None or extension in (".txt", ".dat"):
        with as_text(path, options.encoding if kind else "latin-1", "replace") as file:
            start = file.read(_START) + "\n"
        kind = next((name for name, form in _STARTS.items() if form.match(start)), kind)
    if kind is None or (kind in _BINARY and is_compressed(path)):
        binary, text = (", ".join(" ".join(kinds.values()).split()) for kinds in (_BINARY, _TEXT))
        raise ValueError(f"only {binary} files are supported, and {text} with or without .gz")
    if kind not in (*_TABLES, "gct") and (options.sep or options.decimal == ","):
        raise ValueError("sep and decimal are only for .csv and other tables")
    return kind


def is_table(path: Path, options: Options) -> bool:
    with reading(path):
        return _format_of(path, options) in _TABLES


def _table(path: Path, kind: str, options: Options, numeric: "Numeric") -> "Table":
    from warpfit.io.tables import binary, delimited  # pandas is slow to import

    if kind == "delimited":
        return delimited.load(path, options, numeric)
    return getattr(binary, kind)(path, options)


@contextmanager
def reading_table(path: Path, options: Options, expected: Sequence[str] = ()) -> Iterator["Table"]:
    """Errors within the block name the file too. libsvm leaves out `expected` columns of zeros."""
    with reading(path):
        if (kind := _format_of(path, options)) == "libsvm":
            yield import_module("warpfit.io.formats.libsvm").table(path, options, expected)
        elif kind in _TABLES:
            yield _table(path, kind, options, lambda place, name: False)
        else:
            raise ValueError("a table must be CSV or the like, .xlsx, Parquet or libsvm's text")


def _from_table(path: Path, kind: str, options: Options) -> Labelled:
    from warpfit.io.tables.long import tensor
    from warpfit.io.tables.matrix import matrix

    modes, value = options.modes, options.value
    if modes is None and value is None:
        return matrix(_table(path, kind, options, lambda place, name: place > 0))
    if modes is None or value is None or isinstance(modes, str) or len(modes) < 2:
        raise ValueError(
            "a long table needs two or more modes and a value: --modes gene,donor --value expr, or "
            "modes=['gene', 'donor'], value='expr'"
        )
    wanted = {value.strip().casefold()} - {mode.strip().casefold() for mode in modes}
    table = _table(path, kind, options, lambda place, name: name.strip().casefold() in wanted)
    return tensor(table, modes, value)


def _contents(path: Path, options: Options, lazy: bool, finish: Callable[[Any], Any]) -> Any:
    """`finish` takes a `Labelled`, or the counts from 10x."""
    with reading(path), ExitStack() as stack:
        if (kind := _format_of(path, options)) in _THROUGH_PANDAS:
            stack.enter_context(keeping_filters())
        if kind in _TABLES:
            return finish(_from_table(path, kind, options))
        if options.modes or options.value:
            raise ValueError("modes and value are only for .csv and other tables")
        if kind in ("hdf5", "matlab", "netcdf"):
            import_module("warpfit.io.formats.hdf5_trial").refuse_if_fatal(path)
        if kind == "tenx" or (kind == "hdf5" and extension_of(path) != ".h5ad"):
            from warpfit.io.formats import tenx

            if counts := tenx.counts_in(path, options):
                return finish(counts)
        data = import_module(f"warpfit.io.formats.{kind}").load(path, options, lazy)
        if kind == "matrix_market" and "matrix.mtx" in path.name:
            data = import_module("warpfit.io.formats.tenx").with_names(path, data, options)
        return finish(data)


def read_labelled(paths: Sequence[Path], options: Options, *, lazy: bool = False) -> Labelled:
    """Several are stacked. If `lazy`, one dense array in .npy or HDF5 is left on the disk."""

    def labelled(found: Any) -> Labelled:
        return found if isinstance(found, Labelled) else found.labelled()

    if len(paths) == 1:
        return _contents(paths[0], options, lazy, labelled)
    return stacked(paths, lambda path: read_labelled([path], options))


def read(
    path: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    key: str | None = None,
    modes: Sequence[str] | None = None,
    value: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Any:
    """The array in a file: an ndarray, a SciPy sparse array, or an xarray if it has labels.

    It reads NumPy's and MATLAB's files, HDF5, NetCDF, tables (text, Excel and Parquet), GCT, Matrix
    Market, FROSTT, the Tensor Toolbox's text and libsvm's. Counts from 10x give an AnnData. See
    docs/files.md.

    Args:
        path: a file, a folder from 10x, or a list of files to stack along a first mode, "file".
        key: which array or sheet, if the file has several that could be meant.
        modes, value: the columns of a long table, which has a row for each cell. Without them a
            table is a matrix, with labels in its first row and column.
        sep, decimal: a table's separator and decimal mark, if the file leaves them in doubt.
        encoding: that of a text file, such as "utf-16" or "cp1252". It is never guessed.
    """
    options = Options(key, modes, value, sep, decimal, encoding)

    def as_array(found: Any) -> Any:
        with keeping_filters():
            return found.as_array() if isinstance(found, Labelled) else found.as_anndata()

    if isinstance(path, (str, PathLike)):
        return _contents(Path(path), options, False, as_array)
    return as_array(stacked([*map(Path, path)], lambda one: read_labelled([one], options)))


def _write_matrix_market(file: Any, matrix: Any) -> None:
    scipy.io.mmwrite(file, matrix, symmetry="general")


def _write_zipped_matrix_market(file: BinaryIO, matrix: Any) -> None:
    with gzip.GzipFile("", "wb", 1, file) as zipped:  # higher levels are slow, and save little
        _write_matrix_market(zipped, matrix)


def sparse_writer(path: Path) -> Callable[[BinaryIO, Any], None]:
    writers = {
        ".npz": lambda file, matrix: scipy.sparse.save_npz(file, matrix, compressed=False),
        ".mtx": _write_matrix_market,
        ".mtx.gz": _write_zipped_matrix_market,
    }
    for ending, writer in writers.items():
        if path.name.lower().endswith(ending):
            return writer
    raise ValueError(f"cannot write {path}: the name must end in .npz, .mtx or .mtx.gz")
