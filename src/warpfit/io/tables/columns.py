"""A table's columns as features and a target."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from warpfit.data.inputs.spelling import warn_of_twins
from warpfit.io.tables.numbers import is_missing
from warpfit.io.tables.table import Table
from warpfit.io.tables.totals import warn_of_totals
from warpfit.runtime.warning import warn

_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_STARTS_AS_A_NUMBER = re.compile(r"\W{0,3}\d")
_AMOUNT = re.compile(r"\D{1,8}\d[\d.,]*[.,]\d+|([A-Z]{3} |[A-Z]{1,2}\$ ?)-?\d+")  # EUR 3.5
_CODE = re.compile(r"0\d+")
_WHOLE = re.compile(r"(-?\d+)\.0*")
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index|nr\.?|no\.|row(names?|[\W_]?num\w*)?)|unnamed.*|#)|.*[a-z]I[dD]|No"
)


def _values(table: Table, place: int) -> list[str]:
    """The distinct texts of a column, without those that mean a missing value."""
    return [cell for cell in table.labels(place)[1] if not is_missing(cell)]


def _is_text(values: list[str]) -> bool:
    """A column in which most values start as numbers is numeric, so that a slip is reported."""
    return 2 * sum(bool(_STARTS_AS_A_NUMBER.match(cell)) for cell in values) <= len(values) > 0


def _codes_among(values: list[str]) -> list[str]:
    return [*filter(_CODE.fullmatch, values)] if all(map(str.isdigit, values)) else []


def _warn_of_amounts(values: list[str], name: str) -> None:
    if 2 * len(amounts := [*filter(_AMOUNT.fullmatch, values)]) > len(values):
        warn(
            f"column {name!r} is taken as text, though it has amounts such as {amounts[0]!r}. If "
            "they are quantities, leave only their numbers"
        )


def frame(
    table: Table, numeric: Sequence[str], text: Sequence[str], remedy: str = ""
) -> pd.DataFrame:
    """In a text column only an empty cell is missing, since None or NA may be a real value."""
    values = table.numbers(table.places(numeric), remedy)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(f"line {table.line(row)} has infinity in column {numeric[column]!r}")
    texts = dict(zip(text, map(table.texts, table.places(text)), strict=True))
    columns = [pd.Series(cells, name=name, dtype=object) for name, cells in texts.items()]
    return pd.concat([pd.DataFrame(values, columns=numeric), *columns], axis=1)


def _is_row_number(column: pd.Series, is_first: bool) -> bool:
    if not column.is_unique:
        return False
    counts = column.min() in (0, 1) and column.max() - column.min() == len(column) - 1
    is_named = bool(_ID_NAME.fullmatch(str(column.name)))
    return is_named or (counts and (is_first or column.is_monotonic_increasing))


def features(
    table: Table, left_out: Sequence[str], as_text: Sequence[str], kept: Sequence[str]
) -> pd.DataFrame:
    """The columns to learn from. An unnamed index, and row numbers not `kept`, are left out."""
    skipped, forced, wanted = map(table.places, (left_out, as_text, kept))
    names = {i: name for i, name in enumerate(table.header) if name and i not in skipped}
    if not names:
        raise ValueError("it has no column left to learn from")
    numeric, text = [], []
    for place, name in names.items():
        values = [] if table.is_numeric(place) and place not in forced else _values(table, place)
        if place in forced or _is_text(values):
            text.append(name)
            _warn_of_amounts([] if place in forced else values, name)
            if len(values) > _MOST_CATEGORIES or len(values) == len(table):
                raise ValueError(
                    f"column {name!r} has {len(values)} different texts, so seems to identify the "
                    f"rows. Pass --drop {name}"
                )
            if len(labels := table.labels(place)[1]) == 1 and labels[0]:
                warn(f"column {name!r} is {labels[0]!r} in every row. Pass --drop {name}")
            warn_of_twins(values, name)
            continue
        numeric.append(name)
        if place not in wanted and (codes := _codes_among(values)) and len(values) < len(table):
            message = f"column {name!r} has codes such as {codes[0]!r}, but is taken as quantities"
            warn(f"{message}. Pass it to --text, or to --keep if they are")
    found = frame(table, numeric, text, "Correct it, or pass the column to --text or --drop")
    warn_of_totals(found[numeric].to_numpy(), "row", range(1, len(found) + 1))
    whole = {*found[numeric].columns[(found[numeric] % 1 == 0).all()]}
    for place, name in names.items():
        is_free = name in whole and place not in wanted and found.shape[1] > 1
        if is_free and _is_row_number(found[name], not place):
            message = f"column {name!r} only numbers the rows, so it is left out"
            warn(f"{message}. To learn from it, pass --keep {name}")
            del found[name]
    return found


def target(table: Table, name: str, classify: bool | None) -> pd.Series:
    """Text for classes, or numbers. Unless told, codes and a few whole numbers are classes."""
    (place,) = table.places([name])
    (codes, labels), values = table.labels(place), _values(table, place)
    classes: list[str | None]
    if classify is not False and _is_text(values):
        if odd := [label for label in labels if label and is_missing(label)]:
            message = f"{odd[0]!r} in column {name!r} is taken as a class"
            warn(f"{message}. If it means a missing value, leave those cells empty")
        _warn_of_amounts([] if classify else values, name)
        classes = [label or None for label in labels]
    else:
        if classify is False or not (classify or _codes_among(values)):
            remedy = "Correct it, or for classes pass --task classify to train"
            numbers = frame(table, [name.strip()], [], remedy).iloc[:, 0]
            few = numbers.nunique() <= _MOST_NUMBERED_CLASSES and (numbers.dropna() % 1 == 0).all()
            if classify is False or not few:
                return numbers
        # Programs write 1 as 1.0 in a column with gaps. The class keeps its first spelling.
        spellings: dict[str, str] = {}
        classes = [
            None
            if is_missing(label)
            else spellings.setdefault(
                whole[1] if (whole := _WHOLE.fullmatch(label)) else label, label
            )
            for label in labels
        ]
    warn_of_twins([*filter(None, dict.fromkeys(classes))], name)
    return pd.Series(np.array(classes, object)[codes], dtype=object, name=table.header[place])
