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
    patterns: Any, others: Any, c: Any, by_a: bool, dense: Any, sums: Any, top: int, bottom: int
) -> None:
    """`others` are the values of the factor that `sums` does not belong to."""
    (a_pointers, a_columns, b_pointers, b_columns), (c_pointers, c_columns, c_values) = patterns, c
    for row in range(top, bottom):
        for place in range(c_pointers[row], c_pointers[row + 1]):
            dense[c_columns[place]] = c_values[place]
        for entry in range(a_pointers[row], a_pointers[row + 1]):
            inner = a_columns[entry]
            for place in range(b_pointers[inner], b_pointers[inner + Unsigned(1)]):
                weight = dense[b_columns[place]]
                if weight != 0:
                    if by_a:
                        sums[entry] += weight * others[place]
                    else:
                        sums[place] += weight * others[entry]
        for place in range(c_pointers[row], c_pointers[row + 1]):
            dense[c_columns[place]] = 0


def derivative(a: Csr, b: Csr, c: Csr, by: str, budget: int | None) -> Tensor:
    own, others = (x.values.numpy() for x in ((a, b) if by == "a" else (b, a)))
    # Threads share the rows of b, so each has its own sums for them, and fixed pieces.
    rows = Rows(a, b, budget, own.nbytes if by == "b" else 0)
    sums = np.zeros((rows.threads if by == "b" else 1, len(own)), own.dtype)
    weights = unsigned(c.pointers), unsigned(c.columns), c.values.numpy()

    def work(thread: int) -> None:
        dense = np.zeros(rows.width, own.dtype)
        for piece in rows.pieces[thread :: rows.threads]:
            _add_up(
                rows.patterns, others, weights, by == "a", dense, sums[thread % len(sums)], *piece
            )

    for_each(work, range(rows.threads), rows.threads)
    return torch.from_numpy(sums.sum(0))
