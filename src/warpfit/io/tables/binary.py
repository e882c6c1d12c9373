"""Excel's workbooks, and Parquet."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from warpfit.data.inputs.labels import default_axes
from warpfit.io.paths import ReadOptions, import_optional, parsing_as
from warpfit.io.tables.header import has_text, header_of
from warpfit.io.tables.table import Table, text_of
from warpfit.runtime.warning import keeping_filters

_FIRST_ROWS = 200
_STYLE_WARNINGS = ("Workbook contains no", ".* extension is not supported")  # openpyxl's warnings


def workbook(path: Path, options: ReadOptions) -> Table:
    """The key names a sheet."""
    with (
        parsing_as("an Excel workbook"),
        keeping_filters(*_STYLE_WARNINGS),
        path.open("rb") as file,
        pd.ExcelFile(file, "openpyxl") as book,
    ):
        names = book.sheet_names
        read = partial(pd.read_excel, book, header=None, dtype=object, na_filter=False)
        sheets = {name: read(name) for name in names if options.key in (None, name)}
    filled = [name for name, sheet in sheets.items() if not sheet.empty]
    if filled[1:] or not sheets:
        problem = "it has several sheets" if sheets else f"it has no sheet {options.key!r}"
        raise ValueError(f"{problem}. Choose with --key or key=: {filled or names}")
    cells = sheets[filled[0]].to_numpy(object) if filled else np.empty((0, 0))
    rows = enumerate(([*map(text_of, row)] for row in cells[:_FIRST_ROWS]), 1)
    line, header = header_of({line: row for line, row in rows if has_text(row)})
    return Table(header, cells[line:].T, lambda row: line + row + 1, options.decimal)


def _plain(column: pd.Series) -> np.ndarray:
    """Numbers, or texts for all else, such as times and lists."""
    if (values := column.to_numpy()).dtype.kind in "biuf":
        return values
    is_text = pd.api.types.infer_dtype(values) == "string"
    return values if is_text else np.array([*map(text_of, column)], object)


def parquet(path: Path, options: ReadOptions) -> Table:
    """An index from pandas becomes the first columns, as it would in CSV."""
    options.refuse_key()
    import_optional("pyarrow", "parquet", "reading Parquet")
    with parsing_as("Parquet"), path.open("rb") as file:
        cells = pd.read_parquet(file)
    names = [*map(text_of, cells.columns)]
    is_numbered = names == [*map(str, range(len(names)))]
    if is_numbered or any(cells.index.names) or 0 not in default_axes(cells):
        names = [*map(text_of, cells.index.names), *names]
        cells = cells.reset_index(allow_duplicates=True)
    if not names:
        raise ValueError("it is empty")
    columns = (_plain(column) for _, column in cells.items())
    return Table(names, columns, lambda row: row + 1, options.decimal)
