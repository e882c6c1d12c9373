"""Results as CSV for spreadsheets."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import pandas as pd

from warpfit.data.storage.files import replacing

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _escaped(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""
    if not isinstance(value, str):
        return "" if pd.isna(value) else str(value)
    risky = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if risky and not _NUMBER.fullmatch(value) else value


def as_csv(table: pd.DataFrame) -> str:
    """Without the index. Numbers have the fewest digits that give them back."""
    text, columns = io.StringIO(), [column.to_numpy() for _, column in table.items()]
    csv.writer(text).writerows(
        map(_escaped, row) for row in (table.columns, *zip(*columns, strict=True))
    )
    return text.getvalue()


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as file:
        file.write(as_csv(table).encode())
