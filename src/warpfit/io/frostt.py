"""FROSTT's text for sparse tensors: each line has an entry's indices, from 1, and its value."""

from itertools import chain
from typing import Any, TextIO

import scipy.sparse

from warpfit.io.text_table import read_table


def parse(file: TextIO) -> Any:
    """An n-D COO array that just holds its entries."""
    lines = enumerate(file, 1)
    number, line = next(((n, text) for n, text in lines if text.partition("#")[0].strip()), (0, ""))
    order = len(line.partition("#")[0].split()) - 1
    if order < 2:
        raise ValueError(
            f"line {number} is {line.strip()[:80]!r}, but an entry has two or more indices and a "
            "value, between spaces. Remove any header, or begin it with #"
            if line
            else "it has no entries"
        )
    # Indices are read as floats too, since numpy.savetxt writes them so.
    names = [f"index {mode + 1}" for mode in range(order)]
    entries = read_table(
        chain([(number, line)], lines), [(n, float) for n in (*names, "value")], "#"
    )
    for name in names:
        column = entries[name]
        if (wrong := ~((column >= 1) & (column < 2**53) & (column == column.round()))).any():
            raise ValueError(
                f"entry {wrong.argmax() + 1} has the index {column[wrong.argmax()]:g}, but indices "
                "are whole numbers that count from 1"
            )
    shape = tuple(int(entries[name].max()) for name in names)
    index = scipy.sparse.get_index_dtype(maxval=max(shape))
    places = tuple((entries[name] - 1).astype(index) for name in names)
    return scipy.sparse.coo_array((entries["value"].copy(), places), shape)
