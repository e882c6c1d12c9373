"""Lines of numbers, read strictly."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

Columns = list[tuple[str, Any]]


def read_table(lines: Iterable[tuple[int, str]], columns: Columns, comment: str) -> np.ndarray:
    """A record for each of the numbered `lines` that is not blank or a comment."""
    number, line = 0, ""

    def texts() -> Iterator[str]:
        nonlocal number, line
        for number, line in lines:  # noqa: B007 (the error names them)
            yield line

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of no entries
            return np.loadtxt(texts(), columns, comments=comment, ndmin=1)
    except ValueError:
        kinds = {"f": "a number like 1.5e3", "i": "a whole number", "u": "a whole number"}
        wanted = ", ".join(f"{name} ({kinds[np.dtype(kind).kind]})" for name, kind in columns)
        raise ValueError(
            f"line {number} is {line.strip()[:80]!r}, but must hold, between spaces: {wanted}"
        ) from None
