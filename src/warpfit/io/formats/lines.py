"""Lines of numbers, read strictly."""

from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import Any

import numpy as np

Columns = list[tuple[str, Any]]
Lines = Iterator[tuple[int, str]]  # with their numbers


def next_data_line(lines: Lines, comment: str) -> tuple[int, str]:
    """The next line that is not blank or a comment, or an empty one."""
    return next(dropwhile(lambda pair: not pair[1].partition(comment)[0].strip(), lines), (0, ""))


def read_records(lines: Iterable[tuple[int, str]], columns: Columns, comment: str) -> np.ndarray:
    """A record for each of the numbered `lines` that is not blank or a comment."""
    number, line = next_data_line(rest := iter(lines), comment)
    if not line:  # of which NumPy would warn
        return np.empty(0, columns)

    def texts() -> Iterator[str]:
        nonlocal number, line
        for number, line in chain([(number, line)], rest):  # noqa: B007, B020 (the error names them)
            yield line

    try:
        return np.loadtxt(texts(), columns, comments=comment, ndmin=1)
    except UnicodeError:
        raise
    except ValueError:
        kinds = {"f": "a number like 1.5e3", "i": "a whole number", "u": "a whole number"}
        wanted = ", ".join(f"{name} ({kinds[np.dtype(kind).kind]})" for name, kind in columns)
        raise ValueError(
            f"line {number} is {line.strip()[:80]!r}, but must hold, between spaces: {wanted}"
        ) from None
