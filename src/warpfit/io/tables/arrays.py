"""A table as an array with labels, which are text as it was typed."""

import math
import re
from collections.abc import Sequence

import numpy as np

from warpfit.data.spelling import warn_of_twins
from warpfit.data.wrappers import Labelled
from warpfit.io.formats.contents import require_memory
from warpfit.io.tables.numbers import is_missing, is_ordered, number, value_of
from warpfit.io.tables.table import Table
from warpfit.io.tables.totals import warn_of_named_totals, warn_of_totals
from warpfit.runtime.warning import warn

_IF_LONG = "If it is a long table, name its columns with --modes and --value, or modes= and value="


def _are_numbers(texts: Sequence[str]) -> bool:
    return all(value_of(text) is not None for text in texts)


def _has_only_text(table: Table, place: int) -> bool:
    if table.is_numeric(place):
        return False
    cells = [cell for cell in table.labels(place)[1] if not is_missing(cell)]
    return bool(cells) and all(
        number(cell, ".") is None and not cell.lstrip("<>+-−$€£( ")[:1].isdigit() for cell in cells
    )


def _are_codes(labels: Sequence[str]) -> bool:
    return all(map(str.isdigit, labels)) and len({*labels}) == len(labels)


def _could_be_an_axis(labels: Sequence[str], values: np.ndarray) -> bool:
    """Such as times, wavelengths, or sample numbers beside data that is not whole."""
    return is_ordered(labels) or (_are_codes(labels) and (values[np.isfinite(values)] % 1).any())


def _bare(table: Table) -> Labelled:
    """Numbers alone, of which the header is the first row."""
    first, rest = table.header, table.numbers(range(len(table.header)))
    for kind, labels in (("row", first[1:]), ("column", table.texts(0).tolist())):
        if _could_be_an_axis(labels, rest[:, 1:]):
            raise ValueError(
                f"its first cell is the number {first[0]}, so it seems to have no labels, but its "
                f"first {kind} could hold them. Give it a first row and column of labels with a "
                "name in the corner, or save it as .npy"
            )
    return Labelled.plain(np.vstack([table.numbers_in_header(), rest]))


def _refuse_pairs(table: Table) -> None:
    names = table.header
    if len(names) > 3 and names[0] != names[1] and names == names[:2] * (len(names) // 2):
        raise ValueError(
            f"it has a pair of columns, {names[0]!r} and {names[1]!r}, for each of "
            f"{len(names) // 2} scans. Keep only the first {names[0]!r}, and name each "
            f"{names[1]!r} after its scan"
        )


def _roles(table: Table) -> tuple[int, list[int]]:
    """The column of labels, and those of numbers."""
    places = range(len(table.header))
    texts = [place for place in places[1:] if _has_only_text(table, place)]
    if not texts or 4 * len(texts) >= len(places):  # as in a long table, which is refused
        return 0, [*places[1:]]
    first = table.labels(0)[1]
    is_data = (
        table.header[0] and _are_numbers(first) and not (is_ordered(first) or _are_codes(first))
    )
    own = texts.pop(0) if is_data and len(table.labels(texts[0])[1]) == len(table) else 0
    if len(table.labels(own)[1]) < len(table):
        return 0, [*places[1:]]
    if texts:
        warn(f"the columns of text {[table.header[i] for i in texts]} are left out")
    return own, [place for place in places if place != own and place not in texts]


def _warn_of_doubtful_labels(
    corner: str, rows: list[str], columns: list[str], values: np.ndarray
) -> None:
    is_a_row = len({re.sub(r"\d+", "0", label) for label in (corner, *rows)}) == 1  # g1, g2, g3
    if corner and _are_numbers(rows):
        message = f"column {corner!r} holds numbers, but is taken as the rows' labels"
        warn(f"{message}. If it is data, add a first column of labels")
    elif corner and _are_numbers(columns) and (is_a_row or not _could_be_an_axis(columns, values)):
        message = f"the first line, {corner!r}, holds numbers, but is taken as the columns' labels"
        warn(f"{message}. If it is data, add a header")
    if 2 * len({*rows}) <= len(rows):
        warn(f"most labels in the first column repeat. {_IF_LONG}")


def matrix(table: Table) -> Labelled:
    """The first row and the first column hold the labels."""
    if len(table.header) < 2:
        raise ValueError(
            f"it has only one column, {table.header[0][:40]!r}, but needs labels and numbers. "
            "Check the separator"
        )
    if value_of(table.header[0]) is not None:
        return _bare(table)
    _refuse_pairs(table)
    own, places = _roles(table)
    corner, rows = table.header[own], table.texts(own).tolist()
    columns, values = [table.header[i] for i in places], table.numbers(places, _IF_LONG)
    _warn_of_doubtful_labels(corner, rows, columns, values)
    warn_of_totals(values, "row", rows)
    warn_of_totals(values.T, "column", columns)
    names = (corner or "row", "column" if corner != "column" else "column 2")
    return Labelled(values, names, (np.array(rows), np.array(columns)))


def _refuse_repeats(table: Table, columns: list[int], cells: np.ndarray) -> None:
    order = cells.argsort(kind="stable")
    later = order[1:][np.diff(cells[order]) == 0].min()
    first = np.argmax(cells == cells[later])
    key = ", ".join(f"{table.header[i]} {table.texts(i)[first]!r}" for i in columns)
    raise ValueError(
        f"lines {table.line(first)} and {table.line(later)} both have {key}. Average or drop "
        "repeats, or add the column that tells them apart to the modes"
    )


def long(table: Table, modes: Sequence[str], value: str) -> Labelled:
    """A row for each cell; the others are missing. Labels keep their order of first appearance."""
    *columns, last = table.places([*modes, value])
    if len({*columns, last}) <= len(columns):
        raise ValueError("modes and value must all be different columns")
    values = table.numbers([last])[:, 0]
    places, labels = zip(*map(table.labels, columns), strict=True)
    for name, codes, texts in zip(modes, places, labels, strict=True):
        if "" in texts:
            raise ValueError(
                f"line {table.line(np.argmax(codes == texts.index('')))} has no label in column "
                f"{name!r}. Fill it in, or remove the line if it holds totals or notes"
            )
        warn_of_twins(texts, name)
        warn_of_named_totals(name, texts)
    shape = tuple(map(len, labels))
    require_memory(shape, 9, ". Check that each of the modes is a column of labels")
    cells, seen = np.asarray(np.ravel_multi_index(places, shape)), np.zeros(math.prod(shape), bool)
    seen[cells] = True
    if np.count_nonzero(seen) < len(cells):
        _refuse_repeats(table, columns, cells)
    dense = np.full(shape, np.nan)
    dense.reshape(-1)[cells] = values
    return Labelled(dense, tuple(map(str.strip, modes)), tuple(map(np.array, labels)))
