"""A table's columns as features and a target."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from warpfit.data.inputs.dates import is_date, is_day_first, parse_dates
from warpfit.data.inputs.spelling import warn_of_twins
from warpfit.estimators.table.categories import MOST_ONE_HOT
from warpfit.estimators.table.words import is_free_text
from warpfit.io.tables.numbers import is_missing
from warpfit.io.tables.table import Table
from warpfit.io.tables.totals import warn_of_totals
from warpfit.runtime.warning import warn

_MOST_DISTINCT = 0.9  # of its rows, in a column of many categories
_MOST_NUMBERED_CLASSES = 20
_STARTS_AS_A_NUMBER = re.compile(r"\W{0,3}\d")
_AMOUNT = re.compile(r"\D{1,8}\d[\d.,]*[.,]\d+|([A-Z]{3} |[A-Z]{1,2}\$ ?)-?\d+")  # EUR 3.5
_CODE = re.compile(r"0\d+")
_WHOLE = re.compile(r"(-?\d+)\.0*")
_DATE_NAME = re.compile(r"(?i:(.*[\W_])?(date|datetime|timestamp)([\W_].*)?)|.*[a-z]Date")
_DATE_NUMBERS = (2e4, 6e4), (1.9e7, 2.1e7), (1e9, 3e9)  # Excel's days, 20241231, Unix time
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index|nr\.?|no\.|row(names?|[\W_]?num\w*)?)|unnamed.*|#)|.*[a-z]I[dD]|No"
)


def _values(table: Table, place: int) -> list[str]:
    """The distinct texts of a column, without those that mean a missing value."""
    return [cell for cell in table.labels(place)[1] if not is_missing(cell)]


def _is_text(values: list[str]) -> bool:
    """A column in which most values start as numbers is numeric, so that a slip is reported."""
    return 2 * sum(bool(_STARTS_AS_A_NUMBER.match(cell)) for cell in values) <= len(values) > 0


def _are_dates(values: list[str]) -> bool:
    """By most of the first values, so that a slip is reported."""
    return 2 * sum(map(is_date, first := values[:1000])) > len(first)


def _codes_among(values: list[str]) -> list[str]:
    return [*filter(_CODE.fullmatch, values)] if all(map(str.isdigit, values)) else []


def _warn_of_amounts(values: list[str], name: str) -> None:
    if 2 * len(amounts := [*filter(_AMOUNT.fullmatch, values)]) > len(values):
        warn(
            f"column {name!r} is taken as text, though it has amounts such as {amounts[0]!r}. If "
            "they are quantities, leave only their numbers"
        )


def _check_categories(table: Table, place: int, values: list[str], is_forced: bool) -> None:
    name, labels = table.header[place], table.labels(place)[1]
    filled = int(pd.Series(table.texts(place)).isin(values).sum())
    if is_free_text(values, filled):
        return
    _warn_of_amounts([] if is_forced else values, name)
    if len(values) == len(table) or len(values) > max(MOST_ONE_HOT, _MOST_DISTINCT * filled):
        raise ValueError(
            f"column {name!r} has {len(values)} different texts in {filled} rows, so seems to "
            f"identify the rows. Pass --drop {name}"
        )
    if len(labels) == 1 and labels[0]:
        warn(f"column {name!r} is {labels[0]!r} in every row. Pass --drop {name}")
    warn_of_twins(values, name)


def dates(
    table: Table, name: str, day_first: bool | None, remedy: str = ""
) -> tuple[pd.Series, bool | None]:
    """A column's dates, and whether it has the day first, which is found out unless it is given."""
    codes, labels = table.labels(*table.places([name]))
    texts = ["" if is_missing(label) else label for label in labels]

    def error_at(code: int, cause: str) -> ValueError:
        cell = f"line {table.line(np.argmax(codes == code))} has {texts[code][:40]!r}"
        return ValueError(f"{cell} in column {name!r}, which {cause}{remedy}")

    day_first = is_day_first(texts, error_at) if day_first is None else day_first
    return pd.Series(parse_dates(texts, day_first, error_at)[codes]), day_first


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


def _warn_of_numbered_dates(column: pd.Series) -> None:
    if any(low < column.min() and column.max() < high for low, high in _DATE_NUMBERS):
        warn(
            f"column {column.name!r} holds numbers, so gives only a trend. For seasons and "
            "weekdays, write its dates like 2024-12-31; or else pass it to --keep"
        )


def features(
    table: Table,
    left_out: Sequence[str],
    as_text: Sequence[str],
    kept: Sequence[str],
    day_first: bool | None = None,
) -> tuple[pd.DataFrame, dict[str, bool | None]]:
    """The columns to learn from, and whether each column of dates has the day first.

    An unnamed index, and row numbers not `kept`, are left out.
    """
    skipped, forced, wanted = map(table.places, (left_out, as_text, kept))
    names = {i: name for i, name in enumerate(table.header) if name and i not in skipped}
    if not names:
        raise ValueError("it has no column left to learn from")
    numeric, text, times, orders = [], [], {}, {}
    for place, name in names.items():
        values = [] if table.is_numeric(place) and place not in forced else _values(table, place)
        if place not in forced and _are_dates(values):
            remedy = ". If these are codes, pass the column to --text"
            times[name], orders[name] = dates(table, name, day_first, remedy)
            continue
        if place in forced or _is_text(values):
            text.append(name)
            _check_categories(table, place, values, place in forced)
            continue
        numeric.append(name)
        if place not in wanted and (codes := _codes_among(values)) and len(values) < len(table):
            message = f"column {name!r} has codes such as {codes[0]!r}, but is taken as quantities"
            warn(f"{message}. Pass it to --text, or to --keep if they are")
    found = frame(table, numeric, text, "Correct it, or pass the column to --text or --drop")
    found = pd.concat([found, pd.DataFrame(times)], axis=1)
    warn_of_totals(found[numeric].to_numpy(), "row", range(1, len(found) + 1))
    whole = {*found[numeric].columns[(found[numeric] % 1 == 0).all()]}
    for place, name in names.items():
        if _DATE_NAME.fullmatch(name) and name in numeric and place not in wanted:
            _warn_of_numbered_dates(found[name])
        is_free = name in whole and place not in wanted and found.shape[1] > 1
        if is_free and _is_row_number(found[name], not place):
            message = f"column {name!r} only numbers the rows, so it is left out"
            warn(f"{message}. To learn from it, pass --keep {name}")
            del found[name]
    return found, orders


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
