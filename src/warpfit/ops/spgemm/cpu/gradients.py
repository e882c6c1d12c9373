"""The gradient of a product on a CPU: the same walk, looking up each product's place in c."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.csr import Csr
from warpfit.ops.spgemm.cpu.loops import Unsigned
from warpfit.ops.spgemm.cpu.plain import Rows, unsigned
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import for_each


@compiled()
def _add_up(
    patterns: Any, others: Any, c: Any, by_a: bool, turns: Any, sums: Any, top: int, bottom: int
) -> None:
    """`others` are the values of the factor that `sums` does not belong to.

    `turns` holds each column's place in the row of c, from 1, or else 0.
    """
    (a_pointers, a_columns, b_pointers, b_columns), (c_pointers, c_columns, c_values) = patterns, c
    for row in range(top, bottom):
        start, stop = np.int64(c_pointers[row]), np.int64(c_pointers[row + 1])
        for place in range(start, stop):
            turns[c_columns[place]] = place - start + 1
        for entry in range(a_pointers[row], a_pointers[row + 1]):
            inner = a_columns[entry]
            for place in range(b_pointers[inner], b_pointers[inner + Unsigned(1)]):
                turn = turns[b_columns[place]]
                if turn and by_a:
                    sums[entry] += c_values[start + turn - 1] * others[place]
                elif turn:
                    sums[place] += c_values[start + turn - 1] * others[entry]
        for place in range(start, stop):
            turns[c_columns[place]] = 0


def derivative(a: Csr, b: Csr, c: Csr, by: str, budget: int | None) -> Tensor:
    own, others = (x.values.numpy() for x in ((a, b) if by == "a" else (b, a)))
    # Threads share the rows of b, so each has its own sums for them, and fixed pieces. The first
    # thread's are the result, which the budget does not count.
    extra = own.nbytes if by == "b" else 0
    rows = Rows(a, b, budget and budget + extra, extra)
    sums = [np.zeros_like(own) for _ in range(rows.threads if by == "b" else 1)]
    weights = unsigned(c.pointers), unsigned(c.columns), c.values.numpy()

    def work(thread: int) -> None:
        turns, target = np.zeros(rows.width, np.uint32), sums[thread % len(sums)]
        for piece in rows.pieces[thread :: rows.threads]:
            _add_up(rows.patterns, others, weights, by == "a", turns, target, *piece)

    for_each(work, range(rows.threads), rows.threads)
    for part in sums[1:]:
        sums[0] += part
    return torch.from_numpy(sums[0])
