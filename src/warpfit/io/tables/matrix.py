"""A table as a matrix. Its labels are text, as it was typed."""

import re
from collections.abc import Sequence

import numpy as np

from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.tables.numbers import as_number, has_words, is_missing, is_monotonic
from warpfit.io.tables.table import Table
from warpfit.io.tables.totals import warn_of_totals
from warpfit.runtime.warning import warn

_IF_LONG = "If it is a long table, name its columns with --modes and --value, or modes= and value="
_HEADING = re.compile(r"(gene|sample|name|probe|feature|well|time|label|id)s?([\W_]?[a-z]+)?", re.I)
_LEAST_AXIS = 5  # fewer numbers are often in order by chance


def _are_numbers(texts: Sequence[str]) -> bool:
    return all(as_number(text) is not None for text in texts)


def _are_codes(labels: Sequence[str]) -> bool:
    return all(map(str.isdigit, labels)) and len({*labels}) == len(labels)


def _has_fractions(values: np.ndarray) -> bool:
    return bool((values[np.isfinite(values)] % 1).any())


def _could_be_an_axis(labels: Sequence[str], values: np.ndarray) -> bool:
    """Whether numeric labels look like times, wavelengths, or sample numbers beside fractions."""
    if not _are_numbers(labels):
        return False
    if _are_codes(labels) and _has_fractions(values):
        return True
    numbers = np.array([*map(as_number, labels)])
    is_apart = (numbers > np.fmax.reduce(values, None, initial=0)).all()
    is_regular = len(labels) > 2 and _is_equispaced(numbers)
    return is_monotonic(labels) and (len(labels) >= _LEAST_AXIS or is_regular or bool(is_apart))


def _is_equispaced(numbers: np.ndarray) -> bool:
    return np.allclose(steps := np.diff(numbers), steps[0]) and steps[0] != 0


def _unlabelled(table: Table) -> Labelled | None:
    """The table as numbers alone, with its header as the first row. None if it has labels."""
    corner, *first = table.header
    below = table.texts(0).tolist()
    if has_words(below[:1]) or (is_missing(corner) and has_words([*first, *below])):
        return None
    rest = table.numbers(range(len(table.header)))
    for kind, labels in (("row", first), ("column", below)):
        if is_missing(corner) and (_are_codes(labels) or _could_be_an_axis(labels, rest[:, 1:])):
            return None
        if _could_be_an_axis(labels, rest[:, 1:]):
            raise ValueError(
                f"its first cell is the number {corner}, so it seems to have no labels, but its "
                f"first {kind} could hold them. Give it a first row and column of labels with a "
                "name in the corner, or save it as .npy"
            )
    if not corner and all(first) and all(below):
        if not (is_monotonic(first) or is_monotonic(below)):
            warn("its first row and column are taken as labels. If they are data, write NA first")
        return None
    if is_missing(corner):
        warn("it is taken as numbers alone. If it has labels, put a name in its first cell")
    if (row := table.first_gap()) is not None:
        warn(f"the empty row above line {table.line(row)} is left out. Write NA in missing cells")
    return Labelled.plain(np.vstack([table.numbers_in_header(), rest]))


def _refuse_pairs(table: Table) -> None:
    names = table.header
    if len(names) > 3 and names[0] != names[1] and names == names[:2] * (len(names) // 2):
        raise ValueError(
            f"it has a pair of columns, {names[0]!r} and {names[1]!r}, for each of "
            f"{len(names) // 2} scans. Keep only the first {names[0]!r}, and name each "
            f"{names[1]!r} after its scan"
        )


def has_only_text(table: Table, place: int) -> bool:
    cells = [cell for cell in table.labels(place)[1] if not is_missing(cell)]
    return bool(cells) and all(
        has_words([cell]) and not cell.lstrip("<>+-−$€£( ")[:1].isdigit() for cell in cells
    )


def _label_and_value_columns(table: Table) -> tuple[int, list[int]]:
    """The column of labels, and those of numbers."""
    places, first = range(len(table.header)), table.labels(0)[1]
    texts = [
        place
        for place, cell in enumerate(table.row(0))
        if place and not table.is_numeric(place) and as_number(cell) is None
        if has_only_text(table, place)
    ]
    own, skipped = 0, [*texts]
    if texts and _are_numbers(first) and len(table.labels(texts[0])[1]) == len(table):
        if not table.header[0] and _are_codes(first):  # a program's index, before the labels
            own, skipped = texts.pop(0), [0, *texts]
        elif not (is_monotonic(first) or _are_codes(first)):
            own = texts.pop(0)
    if texts and (4 * len(texts) >= len(places) or len(table.labels(own)[1]) < len(table)):
        return 0, [*places[1:]]  # as in a long table, which is refused
    if texts:
        warn(f"the columns of text {[table.header[i] for i in texts]} are left out")
    return own, sorted({*places} - {own, *skipped})


def _starts_with_an_axis(values: np.ndarray) -> bool:
    if min(values.shape) < 3 or not _is_equispaced(values[0]):
        return False
    if any(map(_is_equispaced, values[1:3])):
        return False
    return values.shape[1] >= _LEAST_AXIS or values[0].min() > values[1:].max()


def _warn_of_doubtful_labels(
    corner: str, rows: list[str], columns: list[str], values: np.ndarray
) -> None:
    is_a_row = len({re.sub(r"\d+", "0", label) for label in (corner, *rows)}) == 1  # g1, g2, g3
    may_be_data = corner and not _HEADING.fullmatch(corner) and not has_words(columns)
    if corner and _are_numbers(rows):
        message = f"column {corner!r} holds numbers, but is taken as the rows' labels"
        warn(f"{message}. If it is data, add a first column of labels")
    elif may_be_data and (is_a_row or not _could_be_an_axis(columns, values)):
        message = f"the first line, {corner!r}, holds numbers, but is taken as the columns' labels"
        warn(f"{message}. If it is data, add a header")
    if "" in rows:
        warn("a row has no label, but is taken as data. If it is another header, remove it")
    elif _starts_with_an_axis(values):
        warn(f"row {rows[0]!r} is taken as data. If it is the header, remove the line above it")
    if 2 * len({*rows}) <= len(rows):
        warn(f"most labels in the first column repeat. {_IF_LONG}")


def matrix(table: Table) -> Labelled:
    """The first row and the first column hold the labels."""
    if len(table.header) < 2:
        raise ValueError(
            f"it has only one column, {table.header[0][:40]!r}, but needs labels and numbers. "
            "Check the separator"
        )
    if not has_words(table.header[:1]) and (unlabelled := _unlabelled(table)):
        return unlabelled
    _refuse_pairs(table)
    own, places = _label_and_value_columns(table)
    corner, rows = table.header[own], table.texts(own).tolist()
    columns, values = [table.header[i] for i in places], table.numbers(places, _IF_LONG)
    if "" in columns:
        raise ValueError(f"its header has no name for column {places[columns.index('')] + 1}")
    _warn_of_doubtful_labels(corner, rows, columns, values)
    warn_of_totals(values, "row", rows)
    warn_of_totals(values.T, "column", columns)
    names = (corner or "row", "column" if corner != "column" else "column 2")
    return Labelled(values, names, (np.array(rows), np.array(columns)))
