"""Excel's workbooks, and Parquet."""

from functools import partial
from pathlib import Path

import pandas as pd

from warpfit.io.paths import Options, by_a_library, optional
from warpfit.io.tables.header import has_text, header_of
from warpfit.io.tables.table import Table, text_of
from warpfit.runtime.warning import keeping_filters

_FIRST_ROWS = 200
_OF_STYLES = ("Workbook contains no", ".* extension is not supported")  # openpyxl's warnings


def workbook(path: Path, options: Options) -> Table:
    """The key names a sheet."""
    with (
        by_a_library("an Excel workbook"),
        keeping_filters(*_OF_STYLES),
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
    cells = sheets[filled[0]].map(text_of) if filled else pd.DataFrame()
    rows = enumerate(cells[:_FIRST_ROWS].to_numpy().tolist(), 1)
    line, header = header_of({line: row for line, row in rows if has_text(row)})
    return Table(header, cells[line:], lambda index: index + 1)


def parquet(path: Path, options: Options) -> Table:
    """An index from pandas becomes the first columns, as it would in CSV."""
    options.refuse_key()
    optional("pyarrow", "parquet", "reading Parquet")
    with by_a_library("Parquet"), path.open("rb") as file:
        cells = pd.read_parquet(file)
    names = [*map(text_of, cells.columns)]
    if any(cells.index.names) or not isinstance(cells.index, pd.RangeIndex):
        names = [*map(text_of, cells.index.names), *names]
        cells = cells.reset_index(allow_duplicates=True)
    for place, kind in enumerate(cells.dtypes):
        if kind.kind in "OmM" and not isinstance(kind, (pd.CategoricalDtype, pd.StringDtype)):
            cells.isetitem(place, cells.iloc[:, place].map(text_of))  # lists and times, too
    return Table(names, cells, lambda index: index + 1)
