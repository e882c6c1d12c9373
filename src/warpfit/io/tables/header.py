"""Find a table's header among its first records, below any title."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from warpfit.io.tables.numbers import as_number, has_words, is_missing, is_monotonic

Record = list[str]


class Header(NamedTuple):
    line: int
    names: Record  # one for each field of a row


def has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


def _filled(cells: Iterable[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def usual_width(records: Iterable[Record]) -> tuple[int, int]:
    """The width that accounts for the most fields, and the number of records that have it."""
    widths = Counter(map(len, records))
    return max(widths.items(), key=lambda pair: (pair[0] * pair[1], pair[0]), default=(0, 0))


def _names(record: Record, rows: list[Record], width: int, like_r: bool) -> Record | None:
    """The record as a header, or None. Only the first column and remarks may lack a name."""
    if len(record) == width - 1 > 1 and rows:
        if not has_text(row[-1] for row in rows):
            record = [*record, ""]
        elif like_r and rows[0][0].strip():
            record = ["", *record]
    if len(record) < width or has_text(record[width:]):
        return None
    names = record[:width]
    if not any(map(has_words, [names, *rows[:1]])):  # numbers alone may have gaps anywhere
        return names
    filled = [
        len(rows) if name.strip() else _filled(row[i] for row in rows)
        for i, name in enumerate(names)
    ]
    first = next((i for i, count in enumerate(filled) if count), 0)
    unnamed = [filled[i] for i in range(first + 1, width) if filled[i] and not names[i].strip()]
    are_remarks = 2 * max(unnamed, default=0) <= len(rows) and 2 * len(unnamed) < _filled(names)
    return names if are_remarks else None


def _is_a_header(names: Record, row: Record, above: Record) -> bool:
    """Whether `names` is surely the header, and not data below the faulty header `above`."""
    over_numbers = [
        n for n, cell in zip(names[1:], row[1:], strict=True) if as_number(cell) is not None
    ]
    if not (over_numbers and names[0].strip()) or all(has_words([n]) for n in over_numbers):
        return True
    is_short = 2 * _filled(above) <= len(names)
    return is_short and not any(map(is_missing, over_numbers)) and is_monotonic(over_numbers)


def _no_header(line: int, record: Record, width: int) -> ValueError:
    gaps = [i + 1 for i, name in enumerate(record) if i and not name.strip()]
    if len(record) == width and gaps:
        fault = f"has no name for column {gaps[0]}"
    else:
        fault = f"has {len(record)} fields, but the rows have {width}"
    return ValueError(
        f"line {line} {fault}. If that line is a title, remove it. Each column needs a name, and "
        "decimal commas need quotes"
    )


def header_of(records: Mapping[int, Record], *, like_r: bool = False) -> Header:
    """`records` are by line, none empty. If `like_r`, the header may lack its first field."""
    if not records:
        raise ValueError("it is empty")
    width, doubtful = usual_width(records.values())[0], None
    for line, record in records.items():
        rows = [row for later, row in records.items() if later > line and len(row) == width]
        if (names := _names(record, rows, width, like_r)) is not None:
            if doubtful and not (rows and _is_a_header(names, rows[0], doubtful[1])):
                raise _no_header(*doubtful, width)
            return Header(line, names)
        is_title = _filled(record) < 2 or record[0].startswith("#")
        if not (is_title or (doubtful and _filled(doubtful[1]) >= _filled(record))):
            doubtful = line, record
    raise _no_header(*(doubtful or next(iter(records.items()))), width)
