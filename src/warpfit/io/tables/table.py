"""A table's columns as labels or as numbers. An error names the line and the cause."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from warpfit.data.inputs.spelling import tidy
from warpfit.io.tables.numbers import as_number, decimal_marks, has_words, is_ambiguous, number
from warpfit.runtime.warning import warn

_MOST_LISTED = 12
# Whether a column is wanted as numbers alone, by its place and its name.
Numeric = Callable[[int, str], bool]


def text_of(cell: Any) -> str:
    if isinstance(cell, str):
        return tidy(cell)
    if np.ndim(cell) == 0 and pd.isna(cell):
        return ""
    if isinstance(cell, (datetime, np.datetime64)):
        return str(pd.Timestamp(cell)).removesuffix(" 00:00:00")
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def _factorise(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(cells, pd.Categorical) and (used := pd.unique(cells.codes)).min(initial=0) == 0:
        places = np.empty(len(cells.categories), used.dtype)  # narrow codes stay narrow
        places[used] = np.arange(len(used))
        return places[cells.codes], cells.categories.to_numpy()[used]
    codes, distinct = pd.factorize(cells)
    if len(codes) and codes.min() < 0:  # the option is slow, so it waits for a missing cell
        return pd.factorize(cells, use_na_sentinel=False)
    return codes, distinct


def _is_empty(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind != "O":
        return pd.isna(column)
    codes, cells = _factorise(column)
    return np.array([not text_of(cell) for cell in cells], bool)[codes]


class Table:
    """Named columns. Empty rows, notes below the data and unnamed remarks are dropped.

    `line_of` gives a row's line in the file. `decimal` may be unknown, and `likely_decimal` then
    settles what 1,234 is.
    """

    def __init__(
        self,
        names: Sequence[str],
        columns: Iterable[np.ndarray],
        line_of: Callable[[int], int],
        decimal: str | None = None,
        likely_decimal: str | None = None,
    ) -> None:
        self._line_of, self._decimal, self._likely_decimal = line_of, decimal, likely_decimal
        self.header, self._columns = [*map(tidy, names)], [*columns]
        self._rows = np.arange(len(self._columns[0]))
        self._drop_empty_rows()
        if not len(self):
            raise ValueError("it has a header, but no rows")
        self._drop_unnamed_columns()

    def _keep(self, rows: np.ndarray | slice) -> None:
        self._rows, self._columns = self._rows[rows], [column[rows] for column in self._columns]

    def _drop_empty_rows(self) -> None:
        first, *others = sorted(self._columns, key=lambda c: c.dtype.kind == "O")  # numbers first
        empty = np.flatnonzero(_is_empty(first))
        for column in others:
            if len(empty):
                empty = empty[_is_empty(column[empty])]
        if len(empty):
            self._keep(np.delete(np.arange(len(self)), empty))
        gaps = np.flatnonzero(np.diff(self._rows) > 1) + 1 if len(empty) else empty
        if 0 < len(gaps) < len(self) - 1:
            most = max(len(self.header) // 2, 1)
            below = range(gaps[-1], len(self))
            if len(self.header) > 2 and all(
                len([*filter(None, self.row(r))]) <= most for r in below
            ):
                warn(f"the notes from line {self.line(below[0])} on are left out")
                self._keep(slice(below[0]))
        if len(self) > 1 and {*self.row(0)} <= {"", "-"}:
            warn(f"line {self.line(0)} has only dashes, as a row of units may, and is left out")
            self.drop_first_rows(1)

    def _drop_unnamed_columns(self) -> None:
        used = [i for i, name in enumerate(self.header) if name or self.labels(i)[1] != [""]]
        if not has_words([*self.header, *self.row(0)]):  # numbers alone may have gaps anywhere
            used = [*range(used[0], used[-1] + 1)]
        else:
            for place in [i for i in used[1:] if not self.header[i]]:
                if not all(has_words([text]) for text in self.labels(place)[1] if text):
                    raise ValueError(f"its header has no name for column {place + 1}")
                warn(f"column {place + 1} has no name, so its remarks are left out")
                used.remove(place)
        self.header = [self.header[i] for i in used]
        self._columns = [self._columns[i] for i in used]

    def __len__(self) -> int:
        return len(self._rows)

    def line(self, row: Any) -> int:
        return self._line_of(int(self._rows[row]))

    def row(self, row: int) -> list[str]:
        return [text_of(column[row]) for column in self._columns]

    def first_gap(self) -> int | None:
        """The first row that follows an empty one."""
        return next(map(int, np.flatnonzero(np.diff(self._rows, prepend=-1) > 1)), None)

    def drop_first_rows(self, count: int) -> None:
        self._keep(slice(count, None))

    def has(self, name: str) -> bool:
        return tidy(name).casefold() in map(str.casefold, self.header)

    def places(self, names: Sequence[str]) -> list[int]:
        """The positions of the named columns. Without an exact match, case is ignored."""
        folded = [*map(str.casefold, self.header)]
        exact, loose = (
            (Counter(known), {name: i for i, name in enumerate(known)})
            for known in (self.header, folded)
        )

        def place(name: str) -> int:
            key, (counts, places) = (name, exact) if name in exact[0] else (name.casefold(), loose)
            if counts[key] > 1:
                raise ValueError(f"it has {counts[key]} columns named {name!r}. Rename all but one")
            if counts[key] == 0:
                more = " and more" * (len(folded) > _MOST_LISTED)
                raise ValueError(
                    f"it has no column {name!r}, only {self.header[:_MOST_LISTED]}{more}"
                )
            return places[key]

        return [place(tidy(name)) for name in names]

    def is_numeric(self, place: int) -> bool:
        """Whether the column is known to hold nothing else."""
        return self._columns[place].dtype.kind in "iuf"

    def labels(self, place: int) -> tuple[np.ndarray, list[str]]:
        """Each row's code, and the distinct texts in their order of first appearance."""
        codes, cells = _factorise(self._columns[place])
        known: dict[str, int] = {}
        joined = [known.setdefault(text, len(known)) for text in map(text_of, cells)]
        return np.array(joined)[codes] if len(known) < len(cells) else codes, [*known]

    def has_few_values(self, place: int, most: int) -> bool:
        """From its first rows. The texts of a column of measurements would take long to make."""
        return len(pd.unique(self._columns[place][: 4 * most + 1])) <= 2 * most

    def texts(self, place: int) -> np.ndarray:
        codes, texts = self.labels(place)
        return np.array(texts, object)[codes]

    def numbers(self, places: Sequence[int], remedy: str = "") -> np.ndarray:
        """`(rows, places)` in float64, with NaN in missing cells."""
        found, unparsed = np.empty((len(self), len(places))), []
        for i, column in enumerate(map(self._columns.__getitem__, places)):
            if column.dtype.kind in "biuf":
                found[:, i] = column
            else:
                unparsed.append(i)
        if unparsed:
            found[:, unparsed] = self._parsed([places[i] for i in unparsed], remedy)
        return found

    def numbers_in_header(self) -> list[float]:
        """The header as a row of data. Call `numbers` first, which finds the decimal mark."""
        decimal = self._decimal or [*decimal_marks(self.header), "."][0]
        values = [number(name, decimal) for name in self.header]
        if None in values:
            raise ValueError(
                f"its first cell is the number {self.header[0]}, so it seems to have no labels, "
                f"but {self.header[values.index(None)][:40]!r} is in that line. If it is the "
                "header, put a name in the corner"
            )
        return [value for value in values if value is not None]

    def _parsed(self, places: list[int], remedy: str) -> np.ndarray:
        cells = np.stack([self._columns[place] for place in places], 1)
        if self._decimal != ",":
            with suppress(ValueError, TypeError):
                return cells.astype(float)
        codes, distinct = _factorise(cells.ravel())
        # A workbook's numbers stand beside its texts, and have no decimal mark.
        texts = ["" if isinstance(cell, (int, float)) else text_of(cell) for cell in distinct]

        def error_at(code: int, cause: str) -> ValueError:
            row, column = divmod(int(np.argmax(codes == code)), len(places))
            return ValueError(
                f"line {self.line(row)} has {texts[code][:40]!r} in column "
                f"{self.header[places[column]]!r}, which {cause}"
            )

        decimal = self._decimal or self._decimal_of(texts, error_at)
        values = [
            cell if isinstance(cell, (int, float)) else number(text, decimal)
            for cell, text in zip(distinct, texts, strict=True)
        ]
        if None in values:
            wrong, is_text = values.index(None), np.array([v is None for v in values])[codes]
            if as_number(texts[wrong]) is not None:
                remedy = f"Its decimal mark is not {decimal!r}, but all numbers need the same"
            elif not (is_text[len(places) :].any() or any(map(str.isdigit, texts[wrong]))):
                remedy = f"If that line holds units or more names, remove it. {remedy}".strip()
            raise error_at(wrong, f"is not a number. {remedy or 'Correct it, or leave it empty'}")
        return np.array(values, float)[codes].reshape(cells.shape)

    def _decimal_of(self, texts: list[str], error_at: Callable[[int, str], ValueError]) -> str:
        """A number like 1.234 has a mark between thousands only on good evidence."""
        marks = decimal_marks(texts) or ["."]
        decimal = self._likely_decimal if self._likely_decimal in marks else marks[0]
        other = "," if decimal == "." else "."
        grouped = [i for i, text in enumerate(texts) if other in text and number(text, decimal)]
        if (
            grouped
            and decimal != self._likely_decimal
            and all(is_ambiguous(texts[i]) for i in grouped)
        ):
            raise error_at(
                grouped[0],
                "may have a decimal mark or a mark between thousands. Give the decimal mark with "
                "--decimal or decimal=",
            )
        if decimal == ",":
            self._decimal = decimal  # for its other columns
        return decimal
