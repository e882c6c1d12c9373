"""A table's columns as labels or as numbers. An error names the line and the cause."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from warpfit.data.spelling import tidy
from warpfit.io.tables.numbers import decimals_for, number, value_of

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


def _factorised(cells: Any) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the codes' texts. Some of those may be equal."""
    codes, distinct = pd.factorize(cells)
    if len(codes) and codes.min() < 0:  # the option is slow, so it waits for a missing cell
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    return codes, [*map(text_of, np.asarray(distinct))]


def _is_empty(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.isna().to_numpy()
    codes, texts = _factorised(column)
    return np.array([not text for text in texts], bool)[codes]


class Table:
    """Without the empty rows of `cells`, and the empty columns that have no name.

    `line_of` gives the line in the file for a value of their index. `decimal` may be unknown, and
    `likely_decimal` then settles what 1,234 is.
    """

    def __init__(
        self,
        names: Sequence[str],
        cells: pd.DataFrame,
        line_of: Callable[[int], int],
        decimal: str | None = None,
        likely_decimal: str | None = None,
    ) -> None:
        self._line_of, self._decimal, self._likely_decimal = line_of, decimal, likely_decimal
        if len(cells) > 1 and all(text_of(cell) in ("", "-") for cell in cells.iloc[0]):
            cells = cells.iloc[1:]  # a row of units where there are none
        empty = cells
        for place in np.argsort([kind.kind != "f" for kind in cells.dtypes]):  # the quickest first
            if len(empty := empty[_is_empty(empty.iloc[:, place])]) == 0:
                break
        if len(empty) == len(cells):
            raise ValueError("it has a header, but no rows")
        names = [*map(tidy, names)]
        used = [i for i, name in enumerate(names) if name or not _is_empty(cells.iloc[:, i]).all()]
        if unnamed := [i + 1 for i in used[1:] if not names[i]]:
            raise ValueError(f"its header has no name for column {unnamed[0]}")
        self.header = [names[i] for i in used]
        self._cells = cells if len(used) == len(names) else cells.iloc[:, used]
        if len(empty):
            self._cells = self._cells.drop(empty.index)

    def __len__(self) -> int:
        return len(self._cells)

    def line(self, row: Any) -> int:
        return self._line_of(int(self._cells.index[row]))

    def drop_first_rows(self, count: int) -> None:
        self._cells = self._cells.iloc[count:]

    def has(self, name: str) -> bool:
        return tidy(name).casefold() in map(str.casefold, self.header)

    def places(self, names: Sequence[str]) -> list[int]:
        """Of the columns with these names, or else with them in another letter case."""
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
        return self._cells.dtypes.iloc[place].kind in "iuf"

    def labels(self, place: int) -> tuple[np.ndarray, list[str]]:
        """Each row's code, and the distinct texts in their order of first appearance."""
        codes, cells = _factorised(self._cells.iloc[:, place])
        joined, texts = pd.factorize(np.array(cells, object))
        return joined[codes] if len(texts) < len(cells) else codes, texts.tolist()

    def texts(self, place: int) -> np.ndarray:
        codes, texts = self.labels(place)
        return np.array(texts, object)[codes]

    def numbers(self, places: Sequence[int], remedy: str = "") -> np.ndarray:
        """`(rows, places)` in float64, with NaN in missing cells."""
        cells = self._cells.iloc[:, places]
        found, is_typed = np.empty(cells.shape), [kind.kind in "biuf" for kind in cells.dtypes]
        found[:, is_typed] = cells.loc[:, is_typed].to_numpy(float, na_value=np.nan)
        if typed_by_hand := [i for i, typed in enumerate(is_typed) if not typed]:
            text = cells.iloc[:, typed_by_hand].to_numpy(object)
            found[:, typed_by_hand] = self._parsed(text, [places[i] for i in typed_by_hand], remedy)
        return found

    def numbers_in_header(self) -> list[float]:
        """After `numbers`, which finds the decimal mark."""
        values = [number(name, self._decimal or ".") for name in self.header]
        if None in values:
            name = self.header[values.index(None)]
            raise ValueError(
                f"its first cell is the number {self.header[0]}, so it seems to have no labels, "
                f"but {name[:40]!r} is in that line. If it is the header, put a name in the corner"
            )
        return [value for value in values if value is not None]

    def _parsed(self, cells: np.ndarray, places: list[int], remedy: str) -> np.ndarray:
        if self._decimal != ",":
            with suppress(ValueError, TypeError):
                return cells.astype(float)
        codes, texts = _factorised(cells.ravel())

        def fault(code: Any, cause: str) -> ValueError:
            row, column = divmod(int(np.argmax(codes == code)), len(places))
            return ValueError(
                f"line {self.line(row)} has {texts[code][:40]!r} in column "
                f"{self.header[places[column]]!r}, which {cause}"
            )

        marks = [self._decimal] if self._decimal else decimals_for(texts) or ["."]
        if marks[1:] and not self._likely_decimal:
            raise fault(
                next(i for i, text in enumerate(texts) if "," in text and value_of(text)),
                "may have a decimal comma or a comma between thousands. Give the decimal mark with "
                "--decimal or decimal=",
            )
        decimal = self._likely_decimal if marks[1:] and self._likely_decimal else marks[0]
        self._decimal = decimal if decimal == "," else self._decimal  # for its other columns
        values = [number(text, decimal) for text in texts]
        if None in values:
            wrong = values.index(None)
            if value_of(texts[wrong]) is not None:
                remedy = f"Its decimal mark is not {decimal!r}, but all numbers need the same"
            elif (codes[len(places) :] != wrong).all() and not any(map(str.isdigit, texts[wrong])):
                remedy = f"If that line holds units or more names, remove it. {remedy}".strip()
            raise fault(wrong, f"is not a number. {remedy or 'Correct it, or leave it empty'}")
        return np.array(values, float)[codes].reshape(cells.shape)
