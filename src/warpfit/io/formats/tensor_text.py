"""Tensors as text. FROSTT has a line for each entry: its indices, from 1, and its value.

Other programs put the sizes above that. So does the Tensor Toolbox, after the tensor's kind.
"""

import math
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import sparse_tensor
from warpfit.io.formats.lines import Lines, next_data_line, read_records
from warpfit.io.paths import ReadOptions, open_text
from warpfit.runtime.warning import warn


def _words(line: str) -> list[str]:
    return line.partition("#")[0].split()


def _sizes(lines: Lines, count: int, what: str) -> list[int]:
    number, line = next_data_line(lines, "#")
    if len(words := _words(line)) != count or not all(map(str.isdecimal, words)):
        found = f"line {number} is {line.strip()[:80]!r}" if line else "it ends"
        raise ValueError(f"{found}, but its header must give {what} there")
    return [*map(int, words)]


def _entries(lines: Lines, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Their indices `(entries, order)` and values. numpy.savetxt writes indices as floats."""
    names = [*(f"index {mode + 1}" for mode in range(order)), "value"]
    records = read_records(lines, [(name, float) for name in names], "#")
    table = records.view(float).reshape(-1, order + 1)
    return table[:, :-1], table[:, -1].copy()


def _require_count(promised: int, found: int) -> None:
    if promised != found:
        raise ValueError(f"its header promises {promised} entries, but it has {found}")


def _below_header(lines: Lines, kind: str, order: int, count: int | None) -> Any:
    shape = _sizes(lines, order, f"{order} sizes")
    if kind == "tensor":
        values = read_records(lines, [("value", float)], "#")["value"]
        _require_count(math.prod(shape), len(values))
        return values.reshape(shape, order="F")
    if kind == "sptensor":
        (count,) = _sizes(lines, 1, "the number of entries")
    indices, values = _entries(lines, order)
    _require_count(len(values) if count is None else count, len(values))
    return sparse_tensor(indices, values, shape)


def _without_header(lines: Lines, order: int, first_line: int) -> Any:
    """The first line may still hold the sizes and the count, and so look like an entry."""
    indices, values = _entries(lines, order)
    if values[0] == len(values) - 1 > 0 and (indices[1:] <= indices[0]).all():
        message = f"line {first_line} is taken as the sizes and the number of entries"
        warn(f"{message}. If it is an entry, move it down")
        return sparse_tensor(indices[1:], values[1:], indices[0])
    return sparse_tensor(indices, values, indices.max(0))


def _parse(lines: Lines) -> Any:
    number, line = next_data_line(lines, "#")
    match words := _words(line):
        case ["tensor" | "sptensor" as kind]:
            return _below_header(lines, kind, _sizes(lines, 1, "the number of modes")[0], None)
        case [order] | [order, _] if all(map(str.isdecimal, words)):
            return _below_header(lines, "", int(order), int(words[1]) if words[1:] else None)
        case [_, _, _, *_]:
            return _without_header(chain([(number, line)], lines), len(words) - 1, number)
    raise ValueError(
        f"line {number} is {line.strip()[:80]!r}, but an entry has two or more indices and a "
        "value, between spaces. Remove any header, or begin it with #"
        if line
        else "it has no entries"
    )


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    """An n-D COO array, or an ndarray for the Tensor Toolbox's dense kind."""
    options.refuse_key()
    with open_text(path, options.encoding, "replace") as text:
        return Labelled.plain(_parse(enumerate(text, 1)))
