"""A table as a matrix whose rows are in groups, such as a row for each visit of each patient."""

from collections.abc import Sequence

import numpy as np

from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.tables.long import typed
from warpfit.io.tables.matrix import has_only_text
from warpfit.io.tables.numbers import is_missing
from warpfit.io.tables.table import Table
from warpfit.runtime.warning import warn

_IF_NO_DATA = "If that column only describes the rows, name it in --about"


def _only_counts_rows(values: np.ndarray, groups: np.ndarray) -> bool:
    """Whether a column rises within each group as visits or times do, or is constant there."""
    order = groups.argsort(kind="stable")
    steps = np.diff(values[order])[np.diff(groups[order]) == 0]
    return len(steps) > 1 and bool((steps >= 0).all() and np.ptp(values) > 0)


def grouped_rows(table: Table, groups: str, about: Sequence[str]) -> Labelled:
    """The rows' coordinates are `groups`, then those in `about`, and then any other text."""
    first, *named = table.places([groups, *about])
    rest = [place for place in range(len(table.header)) if place not in (first, *named)]
    named += [place for place in rest if has_only_text(table, place)]
    if not (places := [place for place in rest if place not in named and table.header[place]]):
        raise ValueError(f"it has no column of numbers beside {groups!r}")
    codes, labels = table.labels(first)
    if absent := [code for code, label in enumerate(labels) if is_missing(label)]:
        raise ValueError(f"line {table.line((codes == absent[0]).argmax())} has no {groups}")
    values, columns = table.numbers(places, _IF_NO_DATA), [table.header[place] for place in places]
    if len(gaps := np.argwhere(np.isnan(values))):
        raise ValueError(
            f"line {table.line(gaps[0, 0])} has no value in column {columns[gaps[0, 1]]!r}, but "
            "PARAFAC2 does not take missing cells. Fill it, or drop the row"
        )
    if doubtful := [
        name for name, own in zip(columns, values.T, strict=True) if _only_counts_rows(own, codes)
    ]:
        warn(
            f"the columns {doubtful} are fitted, but seem to describe the rows. If so, name "
            "them in --about; or for a long table, use --modes and --value"
        )
    elif len(places) <= 2 and len(named) > len(about):
        warn(
            f"only the columns {columns} are fitted. A long table needs --modes and --value instead"
        )
    coords = {table.header[first]: np.array(labels)[codes]}
    coords |= {table.header[place]: typed(table.texts(place).tolist()) for place in named}
    rows = coords.pop(table.header[named[0]]) if about and named[0] != first else None
    names = table.header[named[0]] if about else "row", "column"
    return Labelled(values, names, (rows, np.array(columns)), (coords, {}))
