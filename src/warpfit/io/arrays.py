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
from warpfit.io.paths import ReadOptions, extension_of, is_compressed, open_text, reading
from warpfit.io.stack import stacked
from warpfit.runtime.warning import keeping_filters

if TYPE_CHECKING:
    from warpfit.io.tables.table import Numeric, Table

# Each format's extensions. A format is one of `_TABLES` or a module, which is imported when used.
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
_READ_BY_PANDAS = (*_TABLES, "gct", "netcdf", "libsvm")  # which changes warning filters
# Formats with no fixed extension are recognised by their first lines.
_SIGNATURES = {
    "tensor_text": re.compile(r"\s*(sp)?tensor *\n *\d+ *\n"),
    "libsvm": re.compile(r"(#.*\n)*([-+\d.e]+ *\n)*[-+\d.e]+([ \t]+(qid|\d+):[-+\d.e]+)+\s", re.I),
}
_SIGNATURE_LENGTH = 4096  # characters


def _format_of(path: Path, options: ReadOptions) -> str:
    if path.is_dir():
        return "tenx"
    kind = _FORMATS.get(extension := extension_of(path))
    if kind is None or extension in (".txt", ".dat"):
        with open_text(path, options.encoding if kind else "latin-1", "replace") as file:
            start = file.read(_SIGNATURE_LENGTH) + "\n"
        kind = next((name for name, form in _SIGNATURES.items() if form.match(start)), kind)
    if kind is None or (kind in _BINARY and is_compressed(path)):
        binary, text = (", ".join(" ".join(kinds.values()).split()) for kinds in (_BINARY, _TEXT))
        raise ValueError(f"only {binary} files are supported, and {text} with or without .gz")
    if kind not in (*_TABLES, "gct") and (options.sep or options.decimal == ","):
        raise ValueError("sep and decimal are only for .csv and other tables")
    return kind


def is_table(path: Path, options: ReadOptions) -> bool:
    with reading(path):
        return _format_of(path, options) in _TABLES


def _table(path: Path, kind: str, options: ReadOptions, numeric: "Numeric") -> "Table":
    from warpfit.io.tables import binary, delimited  # pandas is slow to import

    if kind == "delimited":
        return delimited.load(path, options, numeric)
    return getattr(binary, kind)(path, options)


@contextmanager
def reading_table(
    path: Path, options: ReadOptions, expected: Sequence[str] = ()
) -> Iterator["Table"]:
    """Errors in the block name the file too. libsvm may omit `expected` columns of zeros."""
    with reading(path):
        if (kind := _format_of(path, options)) == "libsvm":
            yield import_module("warpfit.io.formats.libsvm").table(path, options, expected)
        elif kind in _TABLES:
            yield _table(path, kind, options, lambda place, name: False)
        else:
            raise ValueError("a table must be CSV or the like, .xlsx, Parquet or libsvm's text")


def _from_table(path: Path, kind: str, options: ReadOptions) -> Labelled:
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


def _read_file(path: Path, options: ReadOptions, lazy: bool, finish: Callable[[Any], Any]) -> Any:
    """`finish` takes a `Labelled` or 10x's `Counts`. Its errors name the file too."""
    with reading(path), ExitStack() as stack:
        if (kind := _format_of(path, options)) in _READ_BY_PANDAS:
            stack.enter_context(keeping_filters())
        if kind in _TABLES:
            return finish(_from_table(path, kind, options))
        if options.modes or options.value:
            raise ValueError("modes and value are only for .csv and other tables")
        if kind in ("hdf5", "matlab", "netcdf"):
            import_module("warpfit.io.formats.hdf5_probe").refuse_if_it_crashes(path)
        if kind == "tenx" or (kind == "hdf5" and extension_of(path) != ".h5ad"):
            from warpfit.io.formats import tenx

            if counts := tenx.counts_in(path, options):
                return finish(counts)
        data = import_module(f"warpfit.io.formats.{kind}").load(path, options, lazy)
        if kind == "matrix_market" and "matrix.mtx" in path.name:
            data = import_module("warpfit.io.formats.tenx").with_names(path, data, options)
        return finish(data)


def read_labelled(paths: Sequence[Path], options: ReadOptions, *, lazy: bool = False) -> Labelled:
    """Several files are stacked. If `lazy`, one array in .npy or HDF5 is left on the disk."""

    def labelled(found: Any) -> Labelled:
        return found if isinstance(found, Labelled) else found.labelled()

    if len(paths) == 1:
        return _read_file(paths[0], options, lazy, labelled)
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
    r"""Read an array from a file, in the format that the file's name says.

    It reads the files of NumPy and MATLAB, HDF5, NetCDF, tables (text, Excel and Parquet),
    single-cell data and several kinds of sparse text. Labels come along where the file has
    them. The file is read whole into memory, and pickled objects are never loaded.

    Parameters
    ----------
    path : str, path, or sequence of them
        A file, or a folder from 10x's Cell Ranger. Text may be packed as .gz, .bz2 or .xz. A
        list of files of one shape is stacked along a first mode, "file", that is labelled with
        their names. Each is put in the order of the first one's labels.
    key : str, default=None
        Which array to read, if several could be meant: "x"; "group/x" in HDF5 or NetCDF;
        "data.X" in a MATLAB structure; "layers/counts" or "raw/X" in place of AnnData's X; a
        workbook's sheet; a genome, or what stands before "matrix.mtx", for 10x; or "y" for the
        targets in libsvm's text.
    modes : sequence of str, default=None
        The two or more columns of labels of a long table, which has a row for each cell.
        Absent rows are missing cells, and a repeated cell is an error. Another column that has
        one value for each label of a mode, such as a patient's status, becomes a coordinate.
        Without `modes`, a table is a matrix with labels in its first row and column.
    value : str, default=None
        The column of numbers of a long table. It goes with `modes`.
    sep : str, default=None
        The one character between a table's columns, or "tab". None recognises commas,
        semicolons, tabs and bars, and spaces too unless the file is .csv or .tsv.
    decimal : {".", ","}, default=None
        A table's decimal mark. None recognises it. A file that leaves it in doubt, with only
        numbers like 1,234, gives an error.
    encoding : str, default="utf-8"
        The encoding of a text file, such as "utf-16" or "cp1252". It is never guessed.

    Returns
    -------
    data : ndarray, xarray.DataArray, SciPy sparse array or AnnData
        Dense data is a DataArray if it has labels, and otherwise an ndarray. Sparse data has no
        labels, except for counts from 10x. Notes has the result for each format.

    Raises
    ------
    ValueError
        If the file is empty, damaged or ambiguous. The message names the cause, and the line of
        a text file.
    MemoryError
        If the array does not fit in memory. A fit can stream from a memory map or an HDF5 data
        set instead.

    Warns
    -----
    UserWarning
        If a part of a table is left out, such as notes or a few columns of text; or if a part
        that is kept looks doubtful, such as totals or two spellings of a label.

    See Also
    --------
    load : Read a saved model.

    Notes
    -----
    | File | Result |
    |---|---|
    | .npy, .npz | an ndarray, or the array that `scipy.sparse.save_npz` saved |
    | .csv, .tsv, .txt, .dat, .xlsx, .parquet | a DataArray, or an ndarray if it has no labels |
    | .gct | a DataArray of genes × samples |
    | .nc | a DataArray, with its fill value and scale applied |
    | .mat, of any version | an ndarray, a `csc_array`, or a `coo_array` for an `sptensor` |
    | .h5, .hdf5 | an ndarray; attributes such as `_FillValue` are not applied |
    | .h5ad | cells × genes: a DataArray with the modes "obs" and "var", or a sparse array |
    | a folder or .h5 from 10x | an AnnData of cells × genes |
    | .mtx (Matrix Market) | a `csr_array`, or an ndarray for the dense kind |
    | .tns (FROSTT), the Tensor Toolbox's text | a `coo_array`, or an ndarray if it is dense |
    | .libsvm, .svm | a `csr_array` of samples × features |

    A table's labels stay text, as they were typed. A value is missing, and becomes NaN, if it
    is empty or is `NA`, `N/A`, `NaN`, `null`, `None`, `#N/A`, `<NA>`, `?`, `.` or `-`, in any
    letter case. Parquet needs the extra `[parquet]`, and an AnnData result needs `[anndata]`.

    Examples
    --------
    >>> from pathlib import Path
    >>> import warpfit as wf
    >>> _ = Path("levels.csv").write_text("gene,liver,lung\nALB,9.5,0.1\nSFTPC,NA,8.2\n")
    >>> x = wf.read("levels.csv")
    >>> x["gene"].values.tolist(), x.values.tolist()
    (['ALB', 'SFTPC'], [[9.5, 0.1], [nan, 8.2]])

    A long table has a row for each cell:

    >>> _ = Path("long.csv").write_text("gene,day,expr\nALB,mon,1\nALB,tue,2\nAPOE,mon,3\n")
    >>> x = wf.read("long.csv", modes=["gene", "day"], value="expr")
    >>> x.dims, x.values.tolist()
    (('gene', 'day'), [[1.0, 2.0], [3.0, nan]])
    """
    options = ReadOptions(key, modes, value, sep, decimal, encoding)

    def as_array(found: Any) -> Any:
        with keeping_filters():
            return found.as_array() if isinstance(found, Labelled) else found.as_anndata()

    if isinstance(path, (str, PathLike)):
        return _read_file(Path(path), options, False, as_array)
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
