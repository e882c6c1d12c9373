"""Numbers as people type them."""

import math
import re
from collections.abc import Iterable

_MISSING = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "?", ".", "-"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_PLAIN = str.maketrans("−．", "-.")
_SPACES = " \u00a0\u202f'’"
# By decimal mark: a number with marks between its thousands.
_GROUPED = {
    decimal: re.compile(
        rf"[+-]?[1-9]\d?\d?([{other}{_SPACES}])\d{{3}}(\1\d{{3}})*([{decimal}]\d*)?"
    )
    for decimal, other in (".,", ",.")
}

_TWO_FACED = re.compile(r"[-+−]?[1-9]\d?\d?[.,]\d{3}")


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
        return math.nan if is_missing(cell) else _TRUTHS.get(plain.lower())


def value_of(cell: str) -> float | None:
    """With either decimal mark. None unless it is a number in digits."""
    if not any(map(str.isdigit, cell)):
        return None
    return found if (found := number(cell, ".")) is not None else number(cell, ",")


def has_words(cells: Iterable[str]) -> bool:
    """Anything but numbers and missing values."""
    return any(number(cell, ".") is None and number(cell, ",") is None for cell in cells)


def is_two_faced(cell: str) -> bool:
    """As 1.234 and 1,234 are, which are other numbers with the other decimal mark."""
    return _TWO_FACED.fullmatch(cell.strip()) is not None


def decimals_for(cells: Iterable[str]) -> list[str]:
    """The decimal marks that the cells allow. Without any comma it is a point."""
    cells = {*cells}
    if all(value_of(cell) is None for cell in cells if "," in cell):
        return ["."]
    numeric = [cell for cell in cells if value_of(cell) is not None]
    return [mark for mark in ".," if all(number(cell, mark) is not None for cell in numeric)]


def is_ordered(cells: Iterable[str]) -> bool:
    """Whether they are numbers that only rise or only fall, as times and wavelengths do."""
    values = [value for cell in cells if (value := value_of(cell)) is not None]
    return values in (rising := sorted({*values}), rising[::-1])
