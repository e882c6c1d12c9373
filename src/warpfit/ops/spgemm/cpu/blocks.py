"""The values of a product of blocks, on a CPU."""

from typing import Any

import numpy as np

from warpfit.ops.csr import Csr
from warpfit.ops.spgemm.cpu.loops import Unsigned
from warpfit.ops.spgemm.cpu.plain import Pieces, Rows, unsigned
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import share

_MOST_UNROLLED = 8


@compiled("contract")
def _add_up(
    patterns: Any, values: Any, sizes: Any, blocks: Any, scratch: Any, c: Any, top: int, bottom: int
) -> None:
    """A row of blocks is summed in `scratch`, and then laid out as rows of cells."""
    (a_pointers, a_columns, b_pointers, b_columns), (a_values, b_values) = patterns, values
    down, depth, across = Unsigned(len(sizes[0])), Unsigned(len(sizes[1])), Unsigned(len(sizes[2]))
    (pointers, columns), (turns, sums), (c_columns, c_values) = blocks, scratch, c
    for row in range(top, bottom):
        start, length = Unsigned(pointers[row]), Unsigned(pointers[row + 1] - pointers[row])
        for turn in range(length):
            turns[columns[start + turn]] = turn
        sums[: length * down * across] = 0
        for entry in range(a_pointers[row], a_pointers[row + 1]):
            inner, left = a_columns[entry], Unsigned(entry) * down * depth
            for place in range(b_pointers[inner], b_pointers[inner + Unsigned(1)]):
                right = Unsigned(place) * depth * across
                out = Unsigned(turns[b_columns[place]]) * down * across
                for i in range(down):
                    for k in range(depth):
                        scale = a_values[left + i * depth + k]
                        for j in range(across):
                            sums[out + i * across + j] += scale * b_values[right + k * across + j]
        out = start * down * across
        for i in range(down):
            for turn in range(length):
                for j in range(across):
                    c_columns[out + j] = Unsigned(columns[start + turn]) * across + j
                    c_values[out + j] = sums[(turn * down + i) * across + j]
                out += across


def add_blocks(a: Csr, b: Csr, pattern: Csr, c: Csr) -> None:
    """Write the columns and values of `c`, whose blocks have that `pattern`."""
    down, depth, across = *a.values.shape[1:], b.values.shape[2]
    # A tuple's length is part of its type, so small blocks get loops of a known length.
    sizes = tuple((0,) * n if n <= _MOST_UNROLLED else np.empty(n) for n in (down, depth, across))
    rows = Rows(a, b, None, cells=down * across)
    values = a.values.numpy().ravel(), b.values.numpy().ravel()
    blocks = unsigned(pattern.pointers), unsigned(pattern.columns)
    longest, outputs = int(pattern.pointers.diff().max()), (unsigned(c.columns), c.values.numpy())

    def work(pieces: Pieces) -> None:
        scratch = (
            np.empty(rows.width, np.uint32),
            np.empty(longest * down * across, values[0].dtype),
        )
        for piece in pieces:
            _add_up(rows.patterns, values, sizes, blocks, scratch, outputs, *piece)

    share(work, rows.pieces, rows.threads)
