"""Text with separators. Its first lines give its form, and pandas reads the rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from warpfit.io.paths import ReadOptions, extension_of, open_text
from warpfit.io.tables.header import Header, Record, has_text, header_of, usual_width
from warpfit.io.tables.numbers import as_number, decimal_marks, is_ambiguous, is_missing
from warpfit.io.tables.table import Numeric, Table
from warpfit.runtime.warning import warn

SEPARATORS = "\t;,|"
_SEP_LINE = re.compile(r'"?sep=(.)"?\s*', re.I)  # Excel's
_GEO_METADATA = re.compile(r"!(series|sample)_", re.I)  # of the Gene Expression Omnibus
_FIRST_LINES, _FIRST_BYTES, _LEAST_LINES = 500, 1 << 17, 12
_BLOCK = 1 << 20
_WIDE_RATIO = 10  # from so many columns a row, pandas's cost for each column dominates
# From 3.1, pandas rounds every number correctly, and warns of this option.
_ROUNDS_CORRECTLY = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
_EXACT_PARSING = {} if _ROUNDS_CORRECTLY else {"float_precision": "round_trip"}


def _reader(lines: Iterable[str], sep: str, strict: bool = False) -> Any:
    lines = (" ".join(line.split()) for line in lines) if sep == " " else lines
    return csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=strict)


def _records(lines: list[str], sep: str) -> dict[int, Record]:
    """The records that are not empty, by the number of their last line."""
    found, reader = {}, _reader(lines, sep)
    with suppress(csv.Error):  # with a wrong separator, a field may be too long
        for record in filter(has_text, reader):
            found[reader.line_num] = record
    return found


def _separator(lines: list[str], extension: str) -> str:
    """The one that gives most lines the same number of fields.

    `csv.Sniffer` fails below a title, and takes a decimal comma in every row for the separator.
    """
    candidates = SEPARATORS + " " * (extension not in (".csv", ".tsv"))
    shapes = {sep: usual_width(_records(lines, sep).values()) for sep in candidates}
    scores = {
        sep: (count, sep != " ", width) for sep, (width, count) in shapes.items() if width > 1
    }
    if not scores:
        return "\t" if extension == ".tsv" else ","
    if extension == ".csv" and scores.get(",") == max(scores.values()) != scores.get(";"):
        return ","
    if "\t" in scores:  # text seldom holds a tab by chance
        return "\t"
    best = [sep for sep, score in scores.items() if score == max(scores.values())]
    if best[1:]:
        raise ValueError(
            f"either {best[0]!r} or {best[1]!r} could separate its columns. Say which with --sep "
            "or sep="
        )
    return best[0]


def _first_lines(text: IO[str]) -> list[str]:
    """With GEO's metadata lines blanked, so that the others keep their numbers."""
    lines = []
    while _GEO_METADATA.match(line := text.readline()) or line == "\n":
        lines.append("\n")
    lines += [line, *islice(text, _LEAST_LINES)]
    return lines + text.readlines(_FIRST_BYTES)[:_FIRST_LINES]


@dataclass
class _Body:
    """The records below the header."""

    path: Path
    encoding: str
    sep: str
    header: Header

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        with open_text(self.path, self.encoding) as text:
            for _ in range(self.header.line):
                text.readline()
            yield text

    def records(self) -> Iterator[tuple[int, Record]]:
        """With their line numbers. Empty records are included."""
        with self.text() as text:
            reader = _reader(text, self.sep, strict=True)
            try:
                for record in reader:
                    yield self.header.line + reader.line_num, record
            except csv.Error as error:
                raise ValueError(
                    f"line {self.header.line + reader.line_num} is not CSV ({error}). Check its "
                    "quotes, and the separator"
                ) from None

    def line_of(self, index: int) -> int:
        return next(islice(self.records(), index, None))[0]

    def count_if_regular(self) -> int | None:
        """The fast path of `count`. None unless each line has just the header's separators."""
        others, block = bytes({*range(256)} - {*f'{self.sep}"\n\0'.encode()}), ""
        with self.text() as text:
            blocks = iter(partial(text.read, _BLOCK), "")
            marks = b"".join((block := b).encode().translate(None, others) for b in blocks)
        if b"\0" in marks:
            line = self.header.line + 1 + marks.count(b"\n", 0, marks.index(b"\0"))
            raise ValueError(f"line {line} has a NUL character. The file may be damaged")
        last_ends = len(block) - len(block.rstrip("\n"))
        marks = marks[: len(marks) - last_ends].replace(b'""', b"") + b"\n"
        each, count = (self.sep * (len(self.header.names) - 1) + "\n").encode(), marks.count(b"\n")
        return count if block and self.sep != " " and marks == each * count else None

    def count(self) -> int:
        """The number of records above any notes. pandas would pad a short one in silence."""
        width, after_gap, records, count = len(self.header.names), False, self.records(), 0
        for index, (line, record) in enumerate(records):
            if len(record) != width and has_text(record):
                rest = [len(later) for _, later in records if has_text(later)]
                if _GEO_METADATA.match(record[0]) and not rest:  # the end of a table from GEO
                    break
                if not (after_gap and count) or width in rest:
                    raise self._wrong_width(line, len(record), is_last=width not in rest)
                warn(f"the notes from line {line} on are left out")
                break
            after_gap = not has_text(record)
            count = count if after_gap else index + 1
        return count

    def _wrong_width(self, line: int, width: int, is_last: bool) -> ValueError:
        if width > len(self.header.names):
            cause = "A value with a decimal comma, or a label with a separator, needs quotes"
        elif is_last:
            cause = "The file may be cut short. If it ends in notes, put an empty line above them"
        else:
            cause = "Give it a field for each column, even if that is empty"
        return ValueError(
            f"line {line} has {width} fields, but the header has {len(self.header.names)}. {cause}"
        )

    def texts(self, count: int) -> Iterable[np.ndarray]:
        if count > (width := len(self.header.names)) // _WIDE_RATIO:
            return self.columns(count, dtype=object, na_filter=False)
        rows = (row if has_text(row) else [""] * width for _, row in islice(self.records(), count))
        return np.array([*rows], object).T

    def columns(self, count: int, **options: Any) -> list[np.ndarray]:
        with self.text() as text:
            columns = range(len(self.header.names))
            cells = pd.read_csv(
                text,
                sep=r"\s+" if self.sep == " " else self.sep,
                names=columns,
                usecols=columns,
                index_col=False,
                nrows=count,
                skip_blank_lines=False,
                skipinitialspace=True,
                **options,
            )
        return [c.array if c.dtype == "category" else c.to_numpy() for _, c in cells.items()]


def _parse_columns(
    body: _Body, count: int, rows: list[Record], numeric: Numeric, decimal: str | None
) -> tuple[Iterable[np.ndarray], str | None]:
    """The columns and the decimal mark. pandas parses those with plain numbers in `rows`."""
    if count <= len(names := body.header.names) // _WIDE_RATIO:
        return body.texts(count), decimal
    columns = [*zip(*rows, strict=True)]
    first = next((i for i, cells in enumerate(columns) if has_text((names[i], *cells))), 0)
    places = [
        i
        for i, cells in enumerate(columns)
        if numeric(i - first, names[i])
        and (is_missing(cells[0]) or as_number(cells[0]) is not None)
    ]
    seen = {cell for i in places for cell in columns[i]}
    if places and len(marks := [decimal] if decimal else decimal_marks(seen)) == 1:
        missing = ["", "NA", "NaN", "nan", *filter(is_missing, seen)]
        # Texts that repeat are kept as codes, in a fraction of the memory.
        texts = {i: object if 2 * len({*c}) > len(c) else "category" for i, c in enumerate(columns)}
        with suppress(ValueError):  # a cell further down is not so plain
            return body.columns(
                count,
                dtype=texts | dict.fromkeys(places, float),
                na_values=dict.fromkeys(places, missing),
                keep_default_na=False,
                decimal=marks[0],
                **_EXACT_PARSING,
            ), decimal or ("," if marks == [","] else None)
    return body.texts(count), decimal


def _warn_of_ambiguous_points(rows: list[Record]) -> None:
    """Where semicolons separate columns, points often separate thousands."""
    marked = [c for row in rows for c in row if ("." in c or "," in c) and as_number(c) is not None]
    if marked and all("." in cell and is_ambiguous(cell) for cell in marked):
        warn(
            f"the point in {marked[0].strip()} is taken as a decimal mark. If it separates "
            "thousands, pass --decimal , or decimal=','"
        )


def load(path: Path, options: ReadOptions, numeric: Numeric, titles: int = 0) -> Table:
    """`titles` is the number of first lines to skip."""
    options.refuse_key()
    with open_text(path, options.encoding) as text:
        lines, sep = _first_lines(text), options.sep
    if lines and (declared := _SEP_LINE.fullmatch(lines[0])):
        titles, sep = max(titles, 1), sep or declared[1]
    lines[:titles] = ["\n"] * titles
    sep = sep or _separator(lines, extension_of(path))
    if sep == " ":  # where a comment has fields too
        lines = ["\n" if line.startswith("# ") else line for line in lines]
    records = _records(lines, sep)
    like_r = sep in "\t " or all(line.startswith('"') for line in lines)
    body = _Body(path, options.encoding, sep, header_of(records, like_r=like_r))
    line, names = body.header
    if not (count := body.count_if_regular() or body.count()):
        raise ValueError("it has a header, but no rows")
    rows = [row for later, row in records.items() if later > line and len(row) == len(names)]
    if sep == ";" and not options.decimal:
        _warn_of_ambiguous_points(rows)
    columns, decimal = _parse_columns(body, count, rows, numeric, options.decimal)
    return Table(names, columns, body.line_of, decimal, "," if sep == ";" else None)
