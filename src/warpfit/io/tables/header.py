"""Find a table's header among its first records, below any title."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from warpfit.io.tables.numbers import is_ordered, value_of

Record = list[str]
_LEAST_AXIS = 4  # fewer numbers are often in order by chance


class Header(NamedTuple):
    line: int
    names: Record  # one for each field of a row


def has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


def usual_width(records: Iterable[Record]) -> tuple[int, int]:
    """That of the records which hold most of the fields, and how many those are."""
    widths = Counter(map(len, records))
    return max(widths.items(), key=lambda pair: (pair[0] * pair[1], pair[0]), default=(0, 0))


def _names(record: Record, rows: list[Record], width: int, like_r: bool) -> Record | None:
    """None unless it names each column that has values, but for the first."""
    if len(record) == width - 1 > 1 and rows:
        if not has_text(row[-1] for row in rows):
            record = [*record, ""]
        elif like_r:
            record = ["", *record]
    if len(record) < width or has_text(record[width:]):
        return None
    used = [i for i in range(width) if record[i].strip() or has_text(row[i] for row in rows)]
    return record[:width] if all(record[i].strip() for i in used[1:]) else None


def _is_data(names: Record, row: Record) -> bool:
    pairs = zip(names[1:], row[1:], strict=True)
    numbers = [name for name, cell in pairs if None not in (value_of(name), value_of(cell))]
    is_axis = len(numbers) >= _LEAST_AXIS and is_ordered(numbers)
    return bool(numbers and names[0].strip() and not is_axis)


def _no_header(line: int, record: Record, width: int) -> ValueError:
    if len(record) == width:
        column = next(i for i, name in enumerate(record) if i and not name.strip())
        fault = f"has no name for column {column + 1}"
    else:
        fault = f"has {len(record)} fields, but the rows have {width}"
    return ValueError(
        f"line {line} {fault}. If that line is a title, remove it. Each column needs a name, and "
        "decimal commas need quotes"
    )


def header_of(records: Mapping[int, Record], *, like_r: bool = False) -> Header:
    """`records` are by line, with no empty one. `like_r`, the first column's name may be absent."""
    if not records:
        raise ValueError("it is empty")
    width, above = usual_width(records.values())[0], None
    for line, record in records.items():
        rows = [row for later, row in records.items() if later > line and len(row) == width]
        if (names := _names(record, rows, width, like_r)) is not None:
            # Above data, what seemed a title may be a header with a fault.
            if above and rows and _is_data(names, rows[0]):
                raise _no_header(*above, width)
            return Header(line, names)
        is_title = sum(map(bool, map(str.strip, record))) < 2 or record[0].startswith("#")
        above = None if is_title else (line, record)
    raise _no_header(*next(iter(records.items())), width)
