"""Products of which only some entries are kept, on a CPU. A row is cut as soon as it is summed."""

from typing import Any

import numpy as np
import torch

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm.cpu import loops
from warpfit.ops.spgemm.cpu.loops import Unsigned
from warpfit.ops.spgemm.cpu.plain import Pieces, Rows, bitmap_for, check, unsigned
from warpfit.ops.spgemm.result import allocate
from warpfit.ops.spgemm.selection import Selection
from warpfit.runtime.cpu.jit import compiled, inner
from warpfit.runtime.cpu.threads import share

_CHUNK = 1 << 16  # entries that a thread writes before it hands them over
_SEARCH_COST = 16  # of finding a column in a row of b, in products
_ONE = Unsigned(1)


@inner()
def _add_up(patterns: Any, values: Any, row: int, sums: Any, reached: Any, found: Any) -> Any:
    """Lists the row's columns in `found`, and returns their number."""
    (a_pointers, a_columns, b_pointers, b_columns), (a_values, b_values) = patterns, values
    size = Unsigned(0)
    for entry in range(a_pointers[row], a_pointers[row + 1]):
        inner, scale = a_columns[entry], a_values[entry]
        for place in range(b_pointers[inner], b_pointers[inner + _ONE]):
            column = found[size] = b_columns[place]
            sums[column] += scale * b_values[place]
            size += Unsigned(1 - reached[column])
            reached[column] = 1
    return size


@inner()
def _add_up_within(
    patterns: Any, values: Any, row: int, sums: Any, reached: Any, found: Any, wanted: Any
) -> Any:
    """The same for the `wanted` columns. Others get sums too, which is quicker than a test."""
    (a_pointers, a_columns, b_pointers, b_columns), (a_values, b_values) = patterns, values
    size = Unsigned(0)
    for column in wanted:
        sums[column], reached[column] = 0, 0
    for entry in range(a_pointers[row], a_pointers[row + 1]):
        inner, scale = a_columns[entry], a_values[entry]
        start, stop = Unsigned(b_pointers[inner]), Unsigned(b_pointers[inner + _ONE])
        if stop - start <= Unsigned(_SEARCH_COST * len(wanted)):
            for place in range(start, stop):
                column = b_columns[place]
                sums[column] += scale * b_values[place]
                reached[column] = 1
        else:
            for column in wanted:
                place = loops.find(b_columns, start, stop - start, column)
                if b_columns[place] == column:
                    sums[column] += scale * b_values[place]
                    reached[column] = 1
    for column in wanted:
        found[size] = column
        size += Unsigned(reached[column])
    return size


@inner()
def _is_worse(value: Any, column: Any, other: Any, other_column: Any) -> Any:
    if value == other or (value != value and other != other):
        return column > other_column
    return value < other or other != other


@inner()
def _sink(values: Any, columns: Any, size: int, place: int, value: Any, column: Any) -> None:
    """Put an entry at or below `place` in a heap whose root is its worst."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            child += _is_worse(values[child + 1], columns[child + 1], values[child], columns[child])
        if not _is_worse(values[child], columns[child], value, column):
            break
        values[place], columns[place], place = values[child], columns[child], child
    values[place], columns[place] = value, column


@inner()
def _keep_largest(sums: Any, reached: Any, found: Any, count: Any, heap: Any, floor: Any) -> int:
    """Clear all but the best that the heap has room for, which stay first in `found`.

    `floor` holds the threshold, or nothing.
    """
    size, has_floor = 0, len(floor) > 0
    threshold = floor[0] if has_floor else sums[0]
    for i in range(count):
        column = found[i]
        value, sums[column], reached[column] = sums[column], 0, 0
        if size == len(heap):
            if not value < heap[0] and _is_worse(heap[0], found[0], value, column):
                _sink(heap, found, size, 0, value, column)
        elif not (has_floor and value <= threshold):
            heap[size], found[size] = value, column
            size += 1
            if size == len(heap):
                for place in range(size // 2 - 1, -1, -1):
                    _sink(heap, found, size, place, heap[place], found[place])
    for i in range(size):
        sums[found[i]] = heap[i]
    return size


@compiled()
def _select(
    patterns: Any, values: Any, mask: Any, floor: Any, scratch: Any, c: Any, top: int, bottom: int
) -> tuple[int, Any]:
    """Write rows until a chunk is full. Returns the next row, and the entries written.

    `floor` is None if no values are compared.
    """
    (sums, reached, found, heap, (marks, words, summary)), (lengths, columns, kept) = scratch, c
    written = np.int64(0)
    for row in range(top, bottom):
        if written >= _CHUNK:
            return row, written
        if mask is None:
            size = np.int64(_add_up(patterns, values, row, sums, reached, found))
        else:
            wanted = mask[1][mask[0][row] : mask[0][row + 1]]
            size = np.int64(_add_up_within(patterns, values, row, sums, reached, found, wanted))
        if floor is None:
            for i in range(size):
                columns[written + i], kept[written + i] = found[i], sums[found[i]]
        else:
            size, used = _keep_largest(sums, reached, found, size, heap, floor), Unsigned(0)
            for i in range(size):
                used = loops.mark(marks, words, used, Unsigned(found[i]))
            loops.sort_words(words, used, summary)
            loops.read_out(marks, words, used, sums, columns, kept, Unsigned(written))
        lengths[row] = size
        written += size
    return bottom, written


def select(a: Csr, b: Csr, selection: Selection, budget: int | None) -> Csr:
    (mask, top_k, threshold), width, dtype = selection, b.shape[1], a.values.numpy().dtype
    check(a=a, b=b, mask=mask)
    most, wanted = min(top_k or width, width), None
    if mask is not None:
        b, mask = csr.ordered(b), csr.ordered(mask)
        wanted = unsigned(mask.pointers), unsigned(mask.columns)
        most = min(most, int(mask.pointers.diff().max()))
    floor = (
        np.array([] if threshold is None else [threshold], dtype) if selection.compares else None
    )
    room = min(_CHUNK, most * a.shape[0]) + most
    rows = Rows(a, b, budget, 5 * width + (most + room) * dtype.itemsize + 4 * room)
    values, lengths = (a.values.numpy(), b.values.numpy()), np.zeros(a.shape[0], np.uint32)
    chunks: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by their first row

    def run(take: Any) -> None:
        def work(pieces: Pieces) -> None:
            dense = (
                np.zeros(width, dtype),
                np.zeros(width, np.uint8),
                np.empty(width + 1, np.uint32),
            )
            scratch = *dense, np.empty(most, dtype), bitmap_for(width)
            out = lengths, np.empty(room, np.uint32), np.empty(room, dtype)
            for top, bottom in pieces:
                while top < bottom:
                    stop, size = _select(
                        rows.patterns, values, wanted, floor, scratch, out, top, bottom
                    )
                    take(top, out[1][:size], out[2][:size])
                    top = stop

        share(work, rows.pieces, rows.threads)

    def hold(top: int, columns: np.ndarray, kept: np.ndarray) -> None:
        chunks[top] = columns.copy(), kept.copy()

    def place(top: int, columns: np.ndarray, kept: np.ndarray) -> None:
        own = slice(start := int(c.pointers[top]), start + len(kept))
        c.columns.numpy()[own], c.values.numpy()[own] = columns, kept

    # The chunks are a second copy of the result. Under a budget, they are computed again instead.
    run(hold if budget is None else lambda *chunk: None)
    pointers = csr.pointers_from(torch.from_numpy(lengths.view(np.int32)), a.pointers.dtype)
    c = allocate(pointers, int(pointers[-1]), a, b)
    if budget is not None:
        run(place)
    while chunks:
        top, chunk = chunks.popitem()
        place(top, *chunk)
    return c
