from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.lanes import WIDTH, load, store, zeros
from warpfit.runtime.cpu.threads import CELL_COST, in_pieces


@compiled()
def _pack(matrix: Any, panels: Any, first: int, stop: int) -> None:
    """A panel has eight of the columns, so a row of it is one vector."""
    for panel in range(len(panels)):
        for row in range(first, stop):
            store(panels, (panel, row, 0), 0)
            for lane in range(min(WIDTH, matrix.shape[1] - panel * WIDTH)):
                panels[panel, row, lane] = matrix[row, panel * WIDTH + lane]


@compiled()
def _multiply(x: Any, panels: Any, out: Any, first: int, stop: int) -> None:
    """A panel at a time, which is more likely than the whole matrix to stay in the cache."""
    pointers, columns, values = x
    for panel in range(len(panels)):
        for row in range(first, stop):
            start, end = np.uint64(pointers[row]), np.uint64(pointers[row + 1])
            total = zeros(panels)
            for entry in range(start, end):
                total += values[entry] * load(panels, (panel, columns[entry], 0))
            store(out, (row, panel * WIDTH), total)


def multiply(x: Any, matrix: Tensor) -> Tensor:
    """`x` is pointers, columns and values."""
    (depth, width), rows, cells = matrix.shape, len(x[0]) - 1, matrix.numpy()
    panels = np.empty((ceil_div(width, WIDTH), depth, WIDTH), cells.dtype)
    out = np.empty((rows, len(panels) * WIDTH), cells.dtype)
    in_pieces(lambda *span: _pack(cells, panels, *span), depth, CELL_COST * width)
    cost = CELL_COST * len(panels) * (len(x[1]) // max(rows, 1) + 1)
    in_pieces(lambda *span: _multiply(x, panels, out, *span), rows, cost)
    return torch.from_numpy(out[:, :width])


@compiled("reassoc")
def row_sums(pointers: Any, terms: Any) -> Any:
    sums = np.empty(len(pointers) - 1, terms.dtype)
    for row in range(len(sums)):
        own, total = terms[pointers[row] : pointers[row + 1]], 0.0
        for k in range(len(own)):
            total += own[k]
        sums[row] = total
    return sums


@compiled()
def transpose(starts: Any, stops: Any, columns: Any, values: Any, width: int) -> Any:
    """The CSR transpose of rows that are each a range of the entries. Its rows are in order."""
    pointers = np.zeros(width + 2, np.int64)
    for row in range(len(starts)):
        for entry in range(starts[row], stops[row]):
            pointers[columns[entry] + 2] += 1
    for column in range(width):
        pointers[column + 2] += pointers[column + 1]
    rows, moved = np.empty(pointers[-1], columns.dtype), np.empty(pointers[-1], values.dtype)
    for row in range(len(starts)):
        for entry in range(starts[row], stops[row]):
            place = pointers[columns[entry] + 1]
            rows[place], moved[place], pointers[columns[entry] + 1] = row, values[entry], place + 1
    return pointers[:-1], rows, moved


@compiled()
def take(x: Any, rows: Any) -> Any:
    (pointers, columns, values), starts = x, np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(rows):
        starts[i + 1] = starts[i] + pointers[row + 1] - pointers[row]
    places, taken = np.empty(starts[-1], np.int64), np.empty(starts[-1], values.dtype)
    for i, row in enumerate(rows):
        for k in range(starts[i + 1] - starts[i]):
            places[starts[i] + k] = columns[pointers[row] + k]
            taken[starts[i] + k] = values[pointers[row] + k]
    return starts, places, taken
