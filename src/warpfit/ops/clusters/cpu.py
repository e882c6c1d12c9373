from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import CELL_COST, in_pieces

_NO_INDICES = np.zeros(0, np.int64)


@compiled()
def move_rows(x: Any, weights: Any, roundings: Any, old: Any, new: Any, digits: Any) -> None:
    """`x` is CSR, or has no pointers and columns if it is dense. No `weights` means ones."""
    (pointers, columns, values), width = x, digits.shape[2] - 1
    rest, nowhere = np.empty(width), np.zeros(digits.shape[1:])
    for row in range(len(old)):
        if old[row] == new[row]:
            continue
        start, stop = row * width, row * width + width
        if len(pointers):
            start, stop = pointers[row], pointers[row + 1]
        weight, cells = np.float64(weights[row] if len(weights) else 1), values[start:stop]
        for k in range(len(cells)):
            rest[k] = weight * cells[k]
        for d, rounding in enumerate(roundings):
            left, joined = digits[old[row], d] if old[row] >= 0 else nowhere[d], digits[new[row], d]
            if len(pointers):
                for k, column in enumerate(columns[start:stop]):
                    digit = rest[k] + rounding - rounding
                    left[column], joined[column] = left[column] - digit, joined[column] + digit
                    rest[k] -= digit
            else:
                for k in range(width):
                    digit = rest[k] + rounding - rounding
                    left[k] = left[k] - digit
                    joined[k] = joined[k] + digit
                    rest[k] = rest[k] - digit
            digit = weight + rounding - rounding
            left[width], joined[width] = left[width] - digit, joined[width] + digit
            weight -= digit
        old[row] = new[row]


def as_arrays(
    x: Rows, weights: Tensor | None, roundings: Tensor, labels: Tensor, digits: Tensor
) -> tuple[Any, ...]:
    """The arguments of `move_rows`, but for the new labels."""
    cells = x.arrays if isinstance(x, SparseRows) else (_NO_INDICES, _NO_INDICES, x.numpy().ravel())
    shares = cells[2][:0] if weights is None else weights.numpy()
    return cells, shares, roundings.numpy(), labels.numpy(), digits.numpy()[0]


@compiled("reassoc")
def average(digits: Any, before: Any, centres: Any, summary: Any) -> None:
    shift, empty, sums = 0.0, 0, np.empty(digits.shape[2])
    for cluster in range(len(centres)):
        own, was, centre = digits[cluster], before[cluster], centres[cluster]
        for k in range(len(sums)):
            sums[k] = own[0, k]
        for d in range(1, len(own)):
            for k in range(len(sums)):
                sums[k] += own[d, k]
        weight = sums[-1]
        empty += weight == 0
        for k in range(len(centre)):
            centre[k] = sums[k] / weight if weight else was[k]
            shift += (centre[k] - was[k]) ** 2
    summary[0], summary[1] = shift, empty


@compiled("contract", "reassoc")
def _errors(x: Any, centres: Any, labels: Any, out: Any, first: int, stop: int) -> None:
    for i in range(first, stop):
        row, centre, total = x[i], centres[labels[i]], x.dtype.type(0)
        for k in range(len(row)):
            total += (row[k] - centre[k]) * (row[k] - centre[k])
        out[i] = total


@compiled("contract", "reassoc")
def _sparse_errors(x: Any, centres: Any, labels: Any, out: Any, noise: float) -> None:
    (pointers, columns, values), norms = x, np.zeros(len(centres))
    for cluster, centre in enumerate(centres):
        norm = 0.0
        for k in range(len(centre)):
            norm += centre[k] * centre[k]
        norms[cluster] = norm
    for i, label in enumerate(labels):
        total, unmet = 0.0, norms[label]
        for entry in range(pointers[i], pointers[i + 1]):
            met = centres[label, columns[entry]]
            total, unmet = total + (met - values[entry]) ** 2, unmet - met * met
        out[i] = total + (unmet if unmet > noise * norms[label] else 0)


def squared_errors(x: Rows, centres: Tensor, labels: Tensor, noise: float) -> Tensor:
    out = np.empty(len(x), (cells := centres.numpy()).dtype)
    if isinstance(x, SparseRows):
        _sparse_errors(x.arrays, cells, labels.numpy(), out, noise)
    else:
        arrays = x.numpy(), cells, labels.numpy(), out
        in_pieces(lambda *span: _errors(*arrays, *span), len(x), CELL_COST * x.shape[1])
    return torch.from_numpy(out)
