"""The product on a CPU: count, allocate, compute. Threads take runs of rows of equal work."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm.cpu import loops
from warpfit.ops.spgemm.result import allocate
from warpfit.ops.tiling import ceil_div
from warpfit.runtime import memory
from warpfit.runtime.cpu.threads import share

_MOST_TILES = 4096
_WORK_A_THREAD = 1 << 16  # enough to repay waking one
_WORK_A_PIECE = 1 << 23  # little enough to hear Ctrl-C

Pieces = Iterator[tuple[int, int]]


def unsigned(indices: Tensor) -> np.ndarray:
    return indices.numpy().view(f"u{indices.itemsize}")


def bitmap_for(width: int) -> tuple[np.ndarray, ...]:
    """A bit for each column, a list of the words in use, and a bit for each word."""
    words = ceil_div(width, 64)
    return (
        np.zeros(words, np.uint64),
        np.empty(words + 1, np.uint32),
        np.zeros(ceil_div(words, 64), np.uint64),
    )


def check(**matrices: Csr | None) -> None:
    for name, x in matrices.items():
        if x and not loops.is_well_formed(unsigned(x.pointers), unsigned(x.columns), x.shape[1]):
            csr.check(x, name)


class Rows:
    """The product of two checked patterns, cut into pieces.

    A thread needs a dense row and `extra` bytes. A product of blocks has so many `cells`.
    """

    def __init__(self, a: Csr, b: Csr, budget: int | None, extra: int = 0, cells: int = 1) -> None:
        self.patterns = tuple(map(unsigned, (a.pointers, a.columns, b.pointers, b.columns)))
        rows, self.width = a.shape[0], b.shape[1]
        tile = ceil_div(rows, _MOST_TILES)
        done = loops.work_of_tiles(*self.patterns[:3], tile).cumsum() * cells
        work = int(done[-1])

        scratch = self.width * a.values.itemsize + self.width // 4 + 1024 + extra
        memory.require(scratch, a.values.device, "Use fewer columns of b at a time", budget)
        self.threads = min(torch.get_num_threads(), ceil_div(work, _WORK_A_THREAD))
        self.threads = memory.room(a.values.device, self.threads * scratch, budget) // scratch
        count = max(work // _WORK_A_PIECE, 4 * self.threads if self.threads > 1 else 1)
        cuts = tile * done.searchsorted(np.arange(1, count) * (work / count))
        self.pieces = [*pairwise([0, *cuts.tolist(), rows])]

    def count(self, lengths: np.ndarray) -> None:
        def work(pieces: Pieces) -> None:
            last_row = np.zeros(self.width, np.uint32)
            for piece in pieces:
                loops.count(self.patterns, last_row, lengths, *piece)

        share(work, self.pieces, self.threads)

    def compute(self, a: Csr, b: Csr, c: Csr, known: Tensor | None = None) -> Csr:
        values = a.values.numpy(), b.values.numpy()
        outputs = unsigned(c.pointers), unsigned(c.columns), c.values.numpy()

        def work(pieces: Pieces) -> None:
            sums, bitmap = np.zeros(self.width, values[0].dtype), bitmap_for(self.width)
            for piece in pieces:
                if known is None:
                    loops.compute(self.patterns, values, sums, bitmap, outputs, *piece)
                else:
                    loops.recompute(self.patterns, values, sums, unsigned(known), outputs, *piece)

        share(work, self.pieces, self.threads)
        return c


def multiply(a: Csr, b: Csr, budget: int | None) -> Csr:
    check(a=a, b=b)
    rows = Rows(a, b, budget)
    pointers = np.zeros(a.shape[0] + 1, a.pointers.numpy().dtype)
    rows.count(pointers[1:])
    entries = int(pointers.sum(dtype=np.int64))
    if entries >= 2**31:
        pointers = pointers.astype(np.int64, copy=False)
    pointers.cumsum(dtype=pointers.dtype, out=pointers)
    return rows.compute(a, b, allocate(torch.from_numpy(pointers), entries, a, b))


class NumericPass:
    """Computes new values for the product `c` of the patterns of `a` and `b`."""

    def __init__(self, a: Csr, b: Csr, c: Csr) -> None:
        self._a, self._b, self._c, self._rows = a, b, c, Rows(a, b, None)

    def __call__(self, a: Csr, b: Csr) -> Csr | None:
        """None if the patterns are not those of the plan."""
        if not (csr.same_pattern(a, self._a) and csr.same_pattern(b, self._b)):
            return None
        c = allocate(self._c.pointers.clone(), len(self._c.columns), a, b)
        return self._rows.compute(a, b, c, self._c.columns)
