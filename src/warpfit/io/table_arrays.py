"""A table as an array with labels, which are text as it was typed."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from warpfit.data.labels import Labelled
from warpfit.io.contents import require_memory
from warpfit.io.table import Table, is_missing


def _is_number(table: Table, cell: str) -> bool:
    return not is_missing(cell) and table.number(cell) is not None


def _could_be_an_axis(table: Table, labels: list[str]) -> bool:
    """Such as times, wavelengths or sample numbers."""
    numbers = pd.Index([*map(table.number, labels)])
    ordered = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    return numbers.is_unique and (ordered or all(label.isdigit() for label in labels))


def matrix(table: Table) -> Labelled:
    """The first row and the first column hold the labels."""
    (corner, *columns), rows = table.header, table.cells[:, 0]
    if not columns:
        raise ValueError(
            "it has only one column, but needs labels and numbers. Check the separator"
        )
    if _is_number(table, corner):
        raise ValueError(
            f"its first cell is the number {corner}, so it seems to have no labels. Add a header "
            "row and a first column of labels, or save it as .npy"
        )
    remedy = (
        "If it is a long table, name its columns with --modes and --value, or modes= and value="
    )
    values = table.numbers(range(1, len(table.header)), remedy)
    if corner.strip() and all(_is_number(table, row) for row in rows):
        message = f"column {corner!r} holds numbers, but is taken as the rows' labels"
        warnings.warn(f"{message}. If it is data, add a first column of labels", stacklevel=4)
    elif all(_is_number(table, column) for column in columns) and not _could_be_an_axis(
        table, columns
    ):
        message = f"the first line, {corner!r}, holds numbers, but is taken as the columns' labels"
        warnings.warn(f"{message}. If it is data, add a header", stacklevel=4)
    elif 2 * len({*rows}) <= len(rows):
        warnings.warn(f"most labels in the first column repeat. {remedy}", stacklevel=4)
    name = corner.strip() or "row"
    names = (name, "column" if name != "column" else "column 2")
    return Labelled(values, names, (rows.astype(str), np.array(columns)))


def long(table: Table, modes: Sequence[str] | None, value: str | None) -> Labelled:
    """A row for each cell; the others are missing. Labels keep their order of first appearance."""
    if modes is None or value is None or isinstance(modes, str) or len(modes) < 2:
        raise ValueError(
            "a long table needs two or more modes and a value: --modes gene,donor --value expr, or "
            "modes=['gene', 'donor'], value='expr'"
        )
    *columns, last = table.places([*modes, value])
    if len({*columns, last}) <= len(columns):
        raise ValueError("modes and value must all be different columns")
    values = table.numbers([last])[:, 0]
    places, labels = zip(*(pd.factorize(table.cells[:, column]) for column in columns), strict=True)
    for name, place, found in zip(modes, places, labels, strict=True):
        bare = pd.Index([label.strip() for label in found])
        if "" in bare:
            line = table.lines[np.argmax(place == np.argmax(bare == ""))]
            raise ValueError(f"line {line} has no label in column {name!r}. Fill it in")
        if bare.has_duplicates:
            twins = found[bare == bare[bare.duplicated()][0]].tolist()
            warnings.warn(f"the labels {twins} of {name!r} differ only by spaces", stacklevel=4)
    shape = tuple(map(len, labels))
    require_memory(shape, 8, ". Check that each of the modes is a column of labels")
    cells = pd.Index(np.ravel_multi_index(places, shape))
    if cells.has_duplicates:
        first, second = np.flatnonzero(cells == cells[cells.duplicated()][0])[:2]
        key = ", ".join(
            f"{n} {c!r}" for n, c in zip(modes, table.cells[first, columns], strict=True)
        )
        raise ValueError(
            f"lines {table.lines[first]} and {table.lines[second]} both have {key}. Average or "
            "drop repeats, or add the column that tells them apart to the modes"
        )
    dense = np.full(shape, np.nan)
    dense[places] = values
    return Labelled(dense, tuple(map(str.strip, modes)), tuple(part.astype(str) for part in labels))
