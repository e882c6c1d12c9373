"""A table's columns as features and a target."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from warpfit.io.table import Table, is_missing

_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_STARTS_AS_A_NUMBER = re.compile(r"\W{0,3}\d")


def text_column(table: Table, place: int) -> pd.Series:
    """Only an empty cell is missing: None and NA may be meant."""
    cells = pd.Series([cell.strip() or None for cell in table.cells[:, place]], dtype=object)
    return cells.rename(table.header[place].strip())


def _is_text(table: Table, place: int) -> bool:
    """A column in which most values start as numbers is numeric, so that a slip is reported."""
    values = [cell for cell in {*table.cells[:, place]} if not is_missing(cell)]
    return (
        2 * sum(bool(_STARTS_AS_A_NUMBER.match(cell.strip())) for cell in values) <= len(values) > 0
    )


def frame(
    table: Table, numeric: Sequence[str], text: Sequence[str], remedy: str = ""
) -> pd.DataFrame:
    values = table.numbers(places := table.places(numeric), remedy)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(
            f"line {table.lines[row]} has infinity in column {table.header[places[column]]!r}"
        )
    columns = [text_column(table, place) for place in table.places(text)]
    return pd.concat([pd.DataFrame(values, columns=numeric), *columns], axis=1)


def features(table: Table, left_out: Sequence[str], as_text: Sequence[str]) -> pd.DataFrame:
    """All other columns. One with no name is an index."""
    skipped, forced = table.places(left_out), table.places(as_text)
    kept = {i: n.strip() for i, n in enumerate(table.header) if i not in skipped and n.strip()}
    if not kept:
        raise ValueError("it has no column left to learn from")
    text = [name for place, name in kept.items() if place in forced or _is_text(table, place)]
    found = frame(
        table,
        [name for name in kept.values() if name not in text],
        text,
        "Correct it, or pass the column to --text or --drop",
    )
    for name in text:
        count = found[name].nunique()
        if count > _MOST_CATEGORIES or count == len(found):
            raise ValueError(
                f"column {name!r} has {count} different texts, so seems to identify the rows. "
                f"Pass --drop {name}"
            )
    return found


def target(table: Table, name: str, classify: bool | None) -> pd.Series:
    """Text for classes, or numbers. Unless told, a few whole numbers are classes."""
    (place,) = table.places([name])
    labels = text_column(table, place)
    if classify is not False and _is_text(table, place):
        if odd := [label for label in labels.dropna().unique() if is_missing(label)]:
            message = f"{odd[0]!r} in column {name!r} is taken as a class"
            warnings.warn(
                f"{message}. If it means a missing value, leave those cells empty", stacklevel=2
            )
        return labels
    if not classify:
        numbers = frame(
            table, [name.strip()], [], "Correct it, or for classes pass --task classify to train"
        ).iloc[:, 0]
        few = numbers.nunique() <= _MOST_NUMBERED_CLASSES and (numbers.dropna() % 1 == 0).all()
        if classify is False or not few:
            return numbers
    # 1 and 1.0 are one class, which keeps its first spelling.
    spellings: dict[float | str, str] = {}

    def spelt(label: str) -> str | None:
        number = table.number(label)
        return (
            None
            if is_missing(label)
            else spellings.setdefault(label if number is None else number, label)
        )

    return labels.map(spelt, na_action="ignore").astype(object)
