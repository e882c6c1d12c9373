"""CSV and TSV as text, read strictly. Nothing is guessed: an error names the line and the cause."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TextIO

import numpy as np

_MISSING = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "?", ".", "-"}
_MOST_LISTED = 12


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def _has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


def _rows(text: TextIO, sep: str) -> dict[int, list[str]]:
    """By line number, without the empty ones."""
    reader = csv.reader(text, delimiter=sep, strict=True)
    try:
        return {reader.line_num: row for row in reader if _has_text(row)}  # noqa: B035
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8") from None
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num} is not CSV ({error}). Check its quotes, and the separator"
        ) from None


def _check_header(line: int, header: list[str], sep: str) -> None:
    if "\0" in header[0]:
        raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8")
    for other, name, option in [
        (";", "semicolons", "';'"),
        ("\t", "tabs", "tab"),
        (",", "commas", ","),
    ]:
        if len(header) == 1 and other != sep and other in header[0]:
            raise ValueError(
                f"line {line} has {name} between its columns. Pass --sep {option} or sep={other!r}"
                + (", and for decimal commas --decimal , or decimal=','" if other == ";" else "")
            )


class Table:
    """`cells` holds text. In TSV, a header that is one name short, as R writes, lacks the first."""

    def __init__(self, text: TextIO, sep: str, decimal: str) -> None:
        sep = "\t" if sep in ("tab", "\\t") else sep
        if not (isinstance(sep, str) and len(sep) == 1) or decimal not in (".", ","):
            raise ValueError("sep must be one character, and decimal must be '.' or ','")
        rows, self._decimal = _rows(text, sep), decimal
        if not rows:
            raise ValueError("it is empty")
        header = rows.pop(first := next(iter(rows)))
        _check_header(first, header, sep)
        if not rows:
            raise ValueError("it has a header, but no rows")
        if len(header) > 1 and {*map(len, rows.values())} == {len(header) + 1}:
            if not _has_text(row[-1] for row in rows.values()):
                header = [*header, ""]
            elif sep == "\t":  # elsewhere it may be a title, or decimal commas
                header = ["", *header]
        self._check_widths(first, header, rows)
        self.lines, cells = np.fromiter(rows, int), np.array([*rows.values()], object)
        used = [i for i, name in enumerate(header) if name.strip() or _has_text(cells[:, i])]
        self.header, self.cells = [header[i] for i in used], cells[:, used]
        if unnamed_columns := [i + 1 for i in used[1:] if not header[i].strip()]:
            raise ValueError(
                f"line {first} has no name for column {unnamed_columns[0]}. If that line is a "
                "title, remove it: the header must come first"
            )

    @staticmethod
    def _check_widths(first: int, header: list[str], rows: dict[int, list[str]]) -> None:
        for place, (line, row) in enumerate(rows.items()):
            if len(row) != len(header):
                if ";" in "".join(header):
                    cause = "If semicolons separate its columns, pass --sep ';' or sep=';'"
                elif header[0].startswith("#") or all(len(r) > len(header) for r in rows.values()):
                    cause = f"If line {first} is a title, remove it: the header must come first"
                    cause += ". Each column needs a name, and decimal commas need quotes" * (
                        len(header) > 1
                    )
                elif len(row) > len(header):
                    cause = "A value with a decimal comma, or a label with a comma, needs quotes"
                else:
                    last = place == len(rows) - 1
                    cause = "The file may be cut short, or end in a note" if last else "Fill it up"
                raise ValueError(
                    f"line {line} has {len(row)} fields, but line {first} has {len(header)}. "
                    + cause
                )

    def places(self, names: Sequence[str]) -> list[int]:
        """Of the columns with these names. Spaces around a name do not count."""
        known = [name.strip() for name in self.header]
        counts, place_of = Counter(known), {name: i for i, name in enumerate(known)}
        for name in map(str.strip, names):
            if counts[name] > 1:
                raise ValueError(
                    f"it has {counts[name]} columns named {name!r}. Rename all but one"
                )
            if counts[name] == 0:
                more = " and more" * (len(known) > _MOST_LISTED)
                raise ValueError(f"it has no column {name!r}, only {known[:_MOST_LISTED]}{more}")
        return [place_of[name.strip()] for name in names]

    def number(self, cell: str) -> float | None:
        """NaN for a missing value, and None for text."""
        try:
            if self._decimal == "," and "." in cell:
                raise ValueError
            return float(cell if self._decimal == "." else cell.replace(",", "."))
        except ValueError:
            return math.nan if is_missing(cell) else None

    def numbers(self, columns: Sequence[int], remedy: str = "") -> np.ndarray:
        found = np.frompyfunc(self.number, 1, 1)(self.cells[:, columns])
        if (wrong := found == np.array(None)).any():
            row, place = np.argwhere(wrong)[0]
            cell, name = self.cells[row, columns[place]], self.header[columns[place]]
            if cell.strip(" +-").replace(",", "").replace(".", "").isdigit():
                remedy = (
                    "For decimal commas pass --decimal , or decimal=','. Remove thousands marks"
                    if self._decimal == "."
                    else "With decimal commas, a number must have no point"
                )
            raise ValueError(
                f"line {self.lines[row]} has {cell[:40]!r} in column {name!r}, which is not a "
                f"number. {remedy or 'Correct it, or leave it empty'}"
            )
        return found.astype(float)
