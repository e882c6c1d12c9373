"""Matrix Market text.

NumPy reads the numbers. SciPy's reader takes "1,5" for 1 and "1.5D+02" for 1.5, and crashes on a
last line that ends in a space.
"""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import require_memory
from warpfit.io.formats.lines import Columns, Lines, next_data_line, read_records
from warpfit.io.paths import ReadOptions, open_text

_FIELDS: dict[str, Columns] = {
    "real": [("value", np.float64)],
    "float": [("value", np.float64)],
    "double": [("value", np.float64)],
    "complex": [("value", np.float64), ("imaginary", np.float64)],
    "integer": [("value", np.int64)],
    "unsigned-integer": [("value", np.uint64)],
    "pattern": [],
}
_SYMMETRIES = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conj}
_MOST_EMPTY_ROWS = 1 << 28  # each takes a pointer, so a slip in the size line would take the memory


def _header(lines: Lines) -> tuple[bool, str, str, list[int]]:
    banner = next(lines, (0, ""))[1].lower().split()
    if len(banner) != 5 or banner[0].lstrip("%") != "matrixmarket":
        raise ValueError(
            "its first line must be like '%%MatrixMarket matrix coordinate real general'"
        )
    choices = (["matrix"], ["coordinate", "array"], [*_FIELDS], ["general", *_SYMMETRIES])
    for word, known in zip(banner[1:], choices, strict=True):
        if word not in known:
            raise ValueError(f"its first line has {word!r} in place of {' or '.join(known)}")
    is_sparse, field, symmetry = banner[2] == "coordinate", banner[3], banner[4]
    sizes = next_data_line(lines, "%")[1].partition("%")[0].split()
    if len(sizes) != 2 + is_sparse or not all(w.isdecimal() and int(w) < 2**63 for w in sizes):
        expected = "rows, columns and entries" if is_sparse else "rows and columns"
        raise ValueError(f"its size line must give the {expected}, but is {' '.join(sizes)[:80]!r}")
    if symmetry != "general" and int(sizes[0]) != int(sizes[1]):
        raise ValueError(f"it is {symmetry}, but not square")
    if field == "pattern" and not is_sparse:
        raise ValueError("an array cannot be a pattern")
    return is_sparse, field, symmetry, [*map(int, sizes)]


def _entries(lines: Lines, columns: Columns, count: int) -> np.ndarray:
    entries = read_records(lines, columns, "%")
    if len(entries) != count:
        raise ValueError(f"its size line promises {count} entries, but it has {len(entries)}")
    return entries


def _values(entries: np.ndarray, field: str) -> np.ndarray:
    if field == "pattern":
        return np.ones(len(entries))
    values = entries["value"].astype(complex if field == "complex" else entries["value"].dtype)
    if field == "complex":
        values.imag = entries["imaginary"]
    return values


def _dense(lines: Lines, field: str, symmetry: str, height: int, width: int) -> np.ndarray:
    if symmetry == "general":
        values = _values(_entries(lines, _FIELDS[field], height * width), field)
        return values.reshape(width, height).T
    skip = int(symmetry == "skew-symmetric")
    values = _values(_entries(lines, _FIELDS[field], height * (height + 1 - 2 * skip) // 2), field)
    columns, rows = np.triu_indices(height, skip)  # the lower triangle, column by column
    matrix = np.zeros((height, width), values.dtype)
    matrix[columns, rows] = _SYMMETRIES[symmetry](values)
    matrix[rows, columns] = values
    return matrix


def _sparse(lines: Lines, field: str, symmetry: str, height: int, width: int, count: int) -> Any:
    if height > count + _MOST_EMPTY_ROWS:
        raise ValueError(
            f"its size line has {height:,} rows for {count:,} entries, but the limit is "
            f"{_MOST_EMPTY_ROWS:,} more rows than entries. Number the rows without gaps"
        )
    require_memory([height], 8)
    entries = _entries(lines, [("row", np.int64), ("column", np.int64), *_FIELDS[field]], count)
    rows, columns, values = entries["row"] - 1, entries["column"] - 1, _values(entries, field)
    outside = (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)
    if outside.any():
        i = outside.argmax()
        raise ValueError(
            f"entry {i + 1} is at ({rows[i] + 1}, {columns[i] + 1}), outside {height} x {width}. "
            "Indices count from 1"
        )
    if symmetry != "general":
        if (rows < columns).any() and (rows > columns).any():
            raise ValueError(
                f"it is {symmetry}, but has entries in both triangles. Keep one, or call it general"
            )
        off = rows != columns
        if symmetry != "symmetric" and (values[~off] != _SYMMETRIES[symmetry](values[~off])).any():
            raise ValueError(f"its diagonal does not suit a {symmetry} matrix. Call it general")
        rows, columns = np.append(rows, columns[off]), np.append(columns, rows[off])
        values = np.append(values, _SYMMETRIES[symmetry](values[off]))
    index = scipy.sparse.get_index_dtype(maxval=max(height, width, len(values)))
    places = rows.astype(index), columns.astype(index)
    return scipy.sparse.csr_array((values, places), (height, width))


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    """A CSR array for coordinates, or an ndarray."""
    options.refuse_key()
    with open_text(path, options.encoding, "replace") as text:
        is_sparse, field, symmetry, sizes = _header(lines := enumerate(text, 1))
        return Labelled.plain((_sparse if is_sparse else _dense)(lines, field, symmetry, *sizes))
