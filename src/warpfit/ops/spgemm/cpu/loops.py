"""Compiled row-by-row loops. Indices come unsigned, which spares a test at each access."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from warpfit.runtime.cpu.jit import compiled, inner

_compiled = compiled()
_FEW = 12  # words that are quickest to sort by insertion
Unsigned = np.uint64


@intrinsic
def _lowest_bit(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], context.get_constant(numba.boolean, True))

    return word(word), generate


@_compiled
def is_well_formed(pointers: Any, columns: Any, width: int) -> bool:
    # A negative index is a huge one here.
    bad = pointers[0] != 0 or pointers[-1] != Unsigned(len(columns))
    for row in range(len(pointers) - 1):
        bad |= pointers[row + 1] < pointers[row]
    for entry in range(len(columns)):
        bad |= columns[entry] >= Unsigned(width)
    return not bad


@_compiled
def work_of_tiles(a_pointers: Any, a_columns: Any, b_pointers: Any, tile: int) -> Any:
    """About the products in each `tile` rows. A row and an entry cost a few products more."""
    rows = len(a_pointers) - 1
    work = np.empty(-(-rows // tile), np.int64)
    for i in range(len(work)):
        total = np.int64(8 * tile)
        for entry in range(a_pointers[i * tile], a_pointers[min((i + 1) * tile, rows)]):
            inner = a_columns[entry]
            total += 4 + np.int64(b_pointers[inner + Unsigned(1)] - b_pointers[inner])
        work[i] = total
    return work


@_compiled
def count(patterns: Any, last_row: Any, lengths: Any, top: int, bottom: int) -> None:
    """`last_row` holds, for each column, one more than the last row that had it."""
    a_pointers, a_columns, b_pointers, b_columns = patterns
    for row in range(top, bottom):
        length, mark = 0, np.uint32(row + 1)
        for entry in range(a_pointers[row], a_pointers[row + 1]):
            inner = a_columns[entry]
            for place in range(b_pointers[inner], b_pointers[inner + Unsigned(1)]):
                column = b_columns[place]
                length += last_row[column] != mark
                last_row[column] = mark
        lengths[row] = length


@numba.njit(inline="always")
def sort_words(words: Any, size: Any, summary: Any) -> None:
    """Sort the first `size` of `words`, which all differ. `summary` is a clear bitmap of them."""
    if size <= _FEW:
        for i in range(Unsigned(1), size):
            word, j = words[i], Unsigned(i)
            while j > 0 and words[j - Unsigned(1)] > word:
                words[j] = words[j - Unsigned(1)]
                j -= Unsigned(1)
            words[j] = word
    elif len(summary) > 32 * size:
        words[:size].sort()
    else:
        for i in range(size):
            word = Unsigned(words[i])
            summary[word >> Unsigned(6)] |= Unsigned(1) << (word & Unsigned(63))
        found = Unsigned(0)
        for group in range(len(summary)):
            bits, summary[group] = summary[group], 0
            while bits:
                words[found] = Unsigned(64 * group) + _lowest_bit(bits)
                found += Unsigned(1)
                bits &= bits - Unsigned(1)


@inner()
def mark(marks: Any, words: Any, size: Any, column: Any) -> Any:
    """Set a column's bit in a bitmap that has `size` words in use, and return their new number."""
    word = column >> Unsigned(6)
    bits, words[size] = marks[word], word
    marks[word] = bits | Unsigned(1) << (column & Unsigned(63))
    return size + Unsigned(bits == 0)


@inner()
def read_out(
    marks: Any, words: Any, size: Any, sums: Any, columns: Any, values: Any, out: Any
) -> None:
    """Move the sums of the sorted `words` to the places from `out` on, and clear their marks."""
    for i in range(size):
        word = Unsigned(words[i])
        bits, marks[word] = marks[word], 0
        while bits:
            column = (word << Unsigned(6)) + _lowest_bit(bits)
            columns[out], values[out], sums[column] = column, sums[column], 0
            out += Unsigned(1)
            bits &= bits - Unsigned(1)


@inner()
def find(columns: Any, start: Any, length: Any, column: Any) -> Any:
    """The last place in a sorted row whose column is at most this one, or else its first."""
    while length > Unsigned(1):
        half = length >> Unsigned(1)
        start += half * Unsigned(columns[start + half] <= column)
        length -= half
    return start


@_compiled
def compute(
    patterns: Any, values: Any, sums: Any, bitmap: Any, c: Any, top: int, bottom: int
) -> None:
    """Add into a dense row, and read it out by a bitmap, so that only its words need sorting."""
    a_pointers, a_columns, b_pointers, b_columns = patterns
    (a_values, b_values), (c_pointers, c_columns, c_values) = values, c
    marks, words, summary = bitmap
    for row in range(top, bottom):
        size = Unsigned(0)
        for entry in range(a_pointers[row], a_pointers[row + 1]):
            inner, scale = a_columns[entry], a_values[entry]
            for place in range(b_pointers[inner], b_pointers[inner + Unsigned(1)]):
                column = Unsigned(b_columns[place])
                sums[column] += scale * b_values[place]
                size = mark(marks, words, size, column)
        sort_words(words, size, summary)
        read_out(marks, words, size, sums, c_columns, c_values, Unsigned(c_pointers[row]))


@_compiled
def recompute(
    patterns: Any, values: Any, sums: Any, known: Any, c: Any, top: int, bottom: int
) -> None:
    """`compute`, where the columns of the result are `known`."""
    a_pointers, a_columns, b_pointers, b_columns = patterns
    (a_values, b_values), (c_pointers, c_columns, c_values) = values, c
    for row in range(top, bottom):
        for entry in range(a_pointers[row], a_pointers[row + 1]):
            inner, scale = a_columns[entry], a_values[entry]
            for place in range(b_pointers[inner], b_pointers[inner + Unsigned(1)]):
                sums[b_columns[place]] += scale * b_values[place]
        for out in range(c_pointers[row], c_pointers[row + 1]):
            column = known[out]
            c_columns[out], c_values[out], sums[column] = column, sums[column], 0
