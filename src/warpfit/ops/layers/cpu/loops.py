"""The compiled parts of a step: sparse products, and the optimiser's one pass over the weights."""

from typing import Any

import numpy as np

from warpfit.ops.layers.passes import MOMENTS
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.lanes import WIDTH, load, root, store, total, zeros

_NESTEROV, _ADAM, _SUM = map(list(MOMENTS).index, ("nesterov", "adam", "sum"))


@compiled("contract")
def multiply(starts: Any, stops: Any, columns: Any, values: Any, right: Any, out: Any) -> None:
    """Sparse rows, each a range of the entries, times the first columns of `right`."""
    for row in range(len(starts)):
        for j in range(out.shape[1]):
            out[row, j] = 0
        for entry in range(starts[row], stops[row]):
            value, source = values[entry], np.uint64(columns[entry])
            for j in range(out.shape[1]):
                out[row, j] += value * right[source, j]


@compiled("contract")
def move(
    kind: int, scalars: Any, cells: Any, gradients: Any, decaying: Any, decaying_rows: int
) -> float:
    """`Optimiser::move` of pass.cuh. Returns the sum of squares of the weights that decay.

    `cells` are the weights, their first moments and their last. `decaying` is 1 for each column
    that decays. Rows are padded to whole lanes, whose gradients are zero.
    """
    weights, firsts, seconds = cells
    rate, decay, momentum = scalars[0], scalars[1], scalars[2]
    fresh_1, fresh_2, epsilon = scalars[3], scalars[4], scalars[5]
    all_squares = 0.0
    for i in range(len(weights)):
        squares = zeros(weights)
        for j in range(0, gradients.shape[1], WIDTH):
            weight, first = load(weights, (i, j)), load(firsts, (i, j))
            penalised = weight * load(decaying, (j,)) if i < decaying_rows else zeros(weights)
            gradient = load(gradients, (i, j)) + decay * penalised
            squares += penalised * penalised
            if kind == _SUM:
                first += rate * gradient
            elif kind == _ADAM:
                second = load(seconds, (i, j))
                first += fresh_1 * (gradient - first)
                second += fresh_2 * (gradient * gradient - second)
                weight -= rate * first / (root(second) + epsilon)
                store(seconds, (i, j), second)
            else:
                first = momentum * first - rate * gradient
                weight += momentum * first - rate * gradient if kind == _NESTEROV else first
            store(weights, (i, j), weight)
            store(firsts, (i, j), first)
        all_squares += total(squares)
    return all_squares
