"""Numbers as people type them."""

import math
import re
from collections.abc import Iterable

_MISSING = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "?", ".", "-"}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_PLAIN = str.maketrans("−．", "-.")
_SPACES = " \u00a0\u202f'’"
# By decimal mark: a number with marks between its thousands.
_GROUPED = {
    decimal: re.compile(
        rf"[+-]?[1-9]\d?\d?([{other}{_SPACES}])\d{{3}}(\1\d{{3}})*([{decimal}]\d*)?"
    )
    for decimal, other in (".,", ",.")
}

_AMBIGUOUS_MARK = re.compile(r"[-+−]?[1-9]\d?\d?[.,]\d{3}")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def number(cell: str, decimal: str) -> float | None:
    """NaN for a missing value, and None for text."""
    plain = cell.strip().translate(_PLAIN)
    if grouped := _GROUPED[decimal].fullmatch(plain):
        plain = plain.replace(grouped[1], "")
    try:
        if decimal == "," and "." in plain:
            raise ValueError
        return float(plain.replace(decimal, "."))
    except ValueError:
        return math.nan if is_missing(cell) else _BOOLEANS.get(plain.lower())


def as_number(cell: str) -> float | None:
    """The value with either decimal mark. None unless the cell is a number in digits."""
    if not any(map(str.isdigit, cell)):
        return None
    return found if (found := number(cell, ".")) is not None else number(cell, ",")


def has_words(cells: Iterable[str]) -> bool:
    """Whether any cell is neither a number nor a missing value."""
    return any(number(cell, ".") is None and number(cell, ",") is None for cell in cells)


def is_ambiguous(cell: str) -> bool:
    """Whether its mark could be decimal or between thousands, as in 1.234 and 1,234."""
    return _AMBIGUOUS_MARK.fullmatch(cell.strip()) is not None


def decimal_marks(cells: Iterable[str]) -> list[str]:
    """The decimal marks that the cells allow. Without any comma it is a point."""
    cells = {*cells}
    if all(as_number(cell) is None for cell in cells if "," in cell):
        return ["."]
    numeric = [cell for cell in cells if as_number(cell) is not None]
    return [mark for mark in ".," if all(number(cell, mark) is not None for cell in numeric)]


def is_monotonic(cells: Iterable[str]) -> bool:
    """Whether they are numbers that only rise or only fall, as times and wavelengths do."""
    values = [value for cell in cells if (value := as_number(cell)) is not None]
    return values in (rising := sorted({*values}), rising[::-1])
