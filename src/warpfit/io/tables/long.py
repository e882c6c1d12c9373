"""A table with a row for each cell of a tensor. Its labels are text, as it was typed."""

import math
from collections.abc import Sequence

import numpy as np

from warpfit.data.inputs.spelling import warn_of_twins
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import require_memory
from warpfit.io.tables.table import Table
from warpfit.io.tables.totals import warn_of_named_totals


def _refuse_repeats(table: Table, columns: list[int], cells: np.ndarray) -> None:
    order = cells.argsort(kind="stable")
    later = order[1:][np.diff(cells[order]) == 0].min()
    first = np.argmax(cells == cells[later])
    key = ", ".join(f"{table.header[i]} {table.texts(i)[first]!r}" for i in columns)
    raise ValueError(
        f"lines {table.line(first)} and {table.line(later)} both have {key}. Average or drop "
        "repeats, or add the column that tells them apart to the modes"
    )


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
    return Labelled(dense, tuple(map(str.strip, modes)), tuple(map(np.array, labels)))
