"""Copy matrices between a strided stack and the lanes of `work`, which is `(rows, columns, 8)`.

A complex matrix takes two neighbouring lanes, for its real and imaginary parts.
"""

from typing import Any

import numpy as np
from torch import Tensor

from warpfit.ops.layout import Layout
from warpfit.ops.staging import MOST_BATCH_AXES
from warpfit.runtime.cpu.jit import inner
from warpfit.runtime.cpu.lanes import WIDTH

SIGNS = np.resize([1.0, -1.0], WIDTH)  # a product with them conjugates
_inner = inner()


def stack_of(layout: Layout, start: Tensor) -> tuple:
    """Its buffer; the sizes of three batch axes, rows and columns; their strides; the parts of an
    element; and the sign of the second part.
    """
    unused, parts = MOST_BATCH_AXES + 2 - len(layout.shape), 2 if start.is_complex() else 1
    shape, strides = (1,) * unused + layout.shape, (0,) * unused + layout.strides
    sign = -1.0 if layout.conjugated else 1.0
    return layout.buffer(start), shape, tuple(parts * step for step in strides), parts, sign


@_inner
def aligned_work(rows: int, columns: int) -> Any:
    """A vector that straddles two cache lines takes twice as long."""
    room = np.zeros((rows * columns + 1) * WIDTH)
    first = -np.int64(room.ctypes.data // 8) % WIDTH
    return room[first : first + rows * columns * WIDTH].reshape(rows, columns, WIDTH)


@_inner
def _start(shape: Any, strides: Any, matrix: int) -> int:
    if shape[1] == 1:
        return matrix * strides[2]
    outer, last = divmod(matrix, shape[2])
    return outer // shape[1] * strides[0] + outer % shape[1] * strides[1] + last * strides[2]


@_inner
def gather(stack: Any, first: int, stop: int, work: Any, first_column: int) -> None:
    """Lanes past `stop` repeat the last matrix."""
    cells, shape, strides, parts, sign = stack
    for lane in range(WIDTH):
        part, matrix = lane & (parts - 1), min(first + (lane >> (parts - 1)), stop - 1)
        start, factor = _start(shape, strides, matrix) + part, sign if part else 1.0
        for i in range(shape[3]):
            for j in range(shape[4]):
                value = cells[np.uint64(start + i * strides[3] + j * strides[4])]
                work[i, np.uint64(first_column + j), lane] = factor * value


@_inner
def scatter(work: Any, first_column: int, stack: Any, first: int, stop: int) -> None:
    cells, shape, strides, parts, _ = stack
    for lane in range(min(WIDTH, (stop - first) * parts)):
        start = (first + (lane >> (parts - 1))) * strides[2] + (lane & (parts - 1))
        for i in range(shape[3]):
            for j in range(shape[4]):
                value = work[i, np.uint64(first_column + j), lane]
                cells[np.uint64(start + i * strides[3] + j * strides[4])] = value
