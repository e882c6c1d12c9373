"""A table with a row for each cell of a tensor. Its labels are text, as it was typed."""

import math
import re
from collections.abc import Sequence

import numpy as np

from warpfit.data.inputs.spelling import warn_of_twins
from warpfit.data.inputs.wrappers import Coords, Labelled
from warpfit.io.checks import require_memory
from warpfit.io.tables.numbers import as_number, is_ambiguous, is_missing
from warpfit.io.tables.table import Table
from warpfit.io.tables.totals import warn_of_named_totals
from warpfit.runtime.warning import warn

_CODE = re.compile(r"0\d|\d{16}")  # with a leading zero, or too long for a float
_ENOUGH_LABELS = 4  # to tell a slip in one from a column that varies


def _refuse_repeats(table: Table, columns: list[int], cells: np.ndarray) -> None:
    order = cells.argsort(kind="stable")
    later = order[1:][np.diff(cells[order]) == 0].min()
    first = np.argmax(cells == cells[later])
    key = ", ".join(f"{table.header[i]} {table.texts(i)[first]!r}" for i in columns)
    raise ValueError(
        f"lines {table.line(first)} and {table.line(later)} both have {key}. Average or drop "
        "repeats, or add the column that tells them apart to the modes"
    )


def typed(texts: list[str]) -> np.ndarray:
    """Numbers if all are plainly so. Codes like 007, and 1,234, stay as they were typed."""
    given = [text for text in texts if not is_missing(text)]
    if not given or any(
        as_number(text) is None or _CODE.match(text) or ("," in text and is_ambiguous(text))
        for text in given
    ):
        return np.array(texts)
    numbers = np.array([as_number(text) for text in texts], float)
    return numbers.astype(int) if (numbers == numbers.round()).all() else numbers


def _by_label(
    table: Table, place: int, groups: np.ndarray, count: int
) -> tuple[list[str], np.ndarray] | None:
    """A column's text for each of `count` labels, and the rows that have another.

    People often fill in only a label's first row. But a few stray notes are no such column.
    """
    if not table.has_few_values(place, 2 * count):
        return None
    codes, texts = table.labels(place)
    filled = codes != (blank := texts.index("") if "" in texts else len(texts))
    found = np.full(count, blank)
    found[groups[filled]] = codes[filled]
    if 2 * np.count_nonzero(found != blank) <= count and (found[groups] != codes).any():
        return None
    others = np.flatnonzero(filled & (found[groups] != codes))
    return np.array([*texts, ""], object)[found].tolist(), others


def _coords(
    table: Table, columns: list[int], value: int, places: Sequence[np.ndarray], shape: Sequence[int]
) -> Coords:
    """Each other column that the labels of one mode decide, such as a patient's status."""
    found: Coords = tuple({} for _ in shape)
    for place, name in enumerate(table.header):
        if not name or place in (*columns, value) or table.header.count(name) > 1:
            continue
        for mode in np.argsort(shape, kind="stable"):
            texts, others = _by_label(table, place, places[mode], shape[mode]) or ([], [])
            mixed = np.unique(places[mode][others])
            if len({*np.delete(texts, mixed)}) < 2 or len(mixed) > max(shape[mode] // 20, 1):
                continue
            if not len(mixed):
                found[mode][name] = typed(texts)
                break
            if shape[mode] >= _ENOUGH_LABELS:
                row, key = others[0], table.header[columns[mode]]
                label, usual = table.texts(columns[mode])[row], texts[places[mode][row]]
                warn(
                    f"column {name!r} is left out, since {key} {label!r} has both "
                    f"{table.texts(place)[row]!r} and {usual!r} in it"
                )
                break
    return found if any(found) else ()


def tensor(table: Table, modes: Sequence[str], value: str) -> Labelled:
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
    coords = _coords(table, columns, last, places, shape)
    return Labelled(dense, tuple(map(str.strip, modes)), tuple(map(np.array, labels)), coords)
