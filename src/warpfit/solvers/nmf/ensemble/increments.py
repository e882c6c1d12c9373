"""Descent on dense data that multiplies the data by the factors' moves, in bfloat16.

A product is linear, so it is the last one plus the data times the other factor's move. The rounding
error is then a small share of that move, and shrinks with it. One product in bfloat16 takes a fifth
of the time of one in float32. Every iteration whose gradient is checked takes its products afresh.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.protocols import NmfOperand
from warpfit.ops import nmf_update
from warpfit.ops.multilinear import add_product
from warpfit.ops.nmf_update.factor import MovingFactor
from warpfit.ops.nnls import LARGEST_RANK
from warpfit.ops.ttm import spec_of_ttm
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.nmf.ensemble.descent import Descent, Edit
from warpfit.solvers.nmf.ensemble.stack import Stack, padded
from warpfit.solvers.nmf.problem import product

_LEAST_CELLS, _LEAST_SIZE = 1 << 20, 128  # below these, the products are not the cost
_ALIGNMENT = 8  # of a row's length, for the tensor cores. The padding is zero, and stays so.
_COLUMNS_AT_ONCE = 1024  # of a fresh product
_CUBLAS_WORKSPACE = 64 << 20
# A component that has shrunk to this share of its squared length may have products that are mostly
# error. Its partner is left as it is until they are fresh.
_FADED = 1e-3
# Of a fit. Below it the rounding, 2e-3 of each cell, would drown what is left to fit, as when some
# features are far larger than the rest. All products are then fresh.
_LEAST_ERROR = 0.03


def repays_increments(operand: NmfOperand, rank: int) -> bool:
    return (
        isinstance(operand, DenseOperand)
        and operand.dtype == torch.float32
        and spec_of_ttm(operand.ttm_chain([None, None])) is not None
        and math.prod(operand.shape) >= _LEAST_CELLS
        and min(operand.shape) >= _LEAST_SIZE
        and rank <= LARGEST_RANK
    )


def _aligned(rows: Tensor) -> Tensor:
    return pad(rows, (0, extra)) if (extra := -rows.shape[1] % _ALIGNMENT) else rows


class DescentByIncrements(Descent):
    @staticmethod
    def bytes_needed(operand: NmfOperand, columns: int) -> int:
        """The data in bfloat16. Values, moves and products, and a copy of one of them."""
        sizes = sum(operand.shape) + 2 * _ALIGNMENT
        kept = 2 * math.prod(size + _ALIGNMENT for size in operand.shape) + 14 * columns * sizes
        fresh = Descent.bytes_needed(operand, min(columns, _COLUMNS_AT_ONCE))
        return kept + 8 * columns * operand.shape[1] + fresh + _CUBLAS_WORKSPACE

    def _first_stacks(self, pattern: Tensor, h: Tensor) -> tuple[Stack, Stack]:
        nmf_update.compile_descents(self._rules, h, moves=True)
        stacks = [self._stack(_aligned(values)) for values in (self._first_w(pattern), h)]
        stacks[1].refresh_grams()
        sizes, (samples, features) = [s.values.shape[1] for s in stacks], self._operand.shape
        self._x = h.new_zeros(sizes, dtype=torch.bfloat16)
        self._x[:samples, :features] = self._operand.ttm_chain([None, None])
        self._products = [torch.zeros_like(stack.values) for stack in stacks]
        # For each mode, its partner's greatest squared lengths since its products were fresh.
        self._peaks = [stack.squares for stack in reversed(stacks)]
        return stacks[0], stacks[1]

    def _stack(self, values: Tensor) -> Stack:
        return Stack(self.layout, values, torch.empty_like(values, dtype=torch.bfloat16))

    def _take_afresh(self, mode: int, other: Stack) -> None:
        size, depth = self._operand.shape[mode], self._operand.shape[1 - mode]
        columns = other.values, other.inverse_lengths.float(), other.lengths.float()
        pieces = (rows.split(_COLUMNS_AT_ONCE) for rows in (*columns, self._products[mode]))
        for values, inverses, lengths, out in zip(*pieces, strict=True):
            units = values.new_empty(padded(len(values), values.device), depth)
            torch.mul(values[:, :depth], inverses, out=units[: len(values)])
            torch.mul(product(self._operand, units, mode)[: len(out)], lengths, out=out[:, :size])
        self._peaks[mode].copy_(other.squares)

    def _add_move(self, mode: int, other: Stack) -> None:
        add_product(self._products[mode], other.multipliers, self._x if mode else self._x.T)
        squares, peaks = other.squares, self._peaks[mode]
        torch.maximum(peaks, squares, out=peaks)
        other.grams[self.layout.diagonal] = squares.masked_fill_(squares < _FADED * peaks, 0)

    def _iterate(self, bring_up_to_date: Callable[[int, Stack], None], *, relaxed: bool) -> None:
        for mode, (own, other) in enumerate([(self.w, self.h), (self.h, self.w)]):
            bring_up_to_date(mode, other)
            products = self.layout.split(self._products[mode])
            rules = self._rules_for(mode, relaxed=relaxed)
            runs = zip(own.runs, other.runs, products, rules, strict=True)
            for mine, (_, _, gram, _), part, rule in runs:
                nmf_update.move(MovingFactor(*mine), gram, part, self._problem.loss.scale, rule)

    def iterate(self, *, relaxed: bool) -> None:
        self._iterate(self._take_afresh, relaxed=relaxed)
        scale, sums = self._problem.loss.scale, self.layout.sums
        overlaps = sums(torch.linalg.vecdot(self._products[1], self.h.values)) * scale
        explained = (2 * overlaps - sums(self.w.grams * self.h.grams, 2)).max() / scale**2
        self._is_close = explained > (1 - _LEAST_ERROR**2) * self._operand.squared_norm

    def runner(self, graphs: Graphs) -> Callable[[int], None]:
        replay = self._replay(graphs, partial(self._iterate, self._add_move, relaxed=True))

        def run(count: int) -> None:
            step = partial(self.iterate, relaxed=True) if self._is_close else replay
            for _ in range(count - 1):
                step()
            self.iterate(relaxed=True)

        return run

    def _edit(self, of_w: Edit, of_h: Edit) -> None:
        """A mode's products go with the other's factor, and lack only H's last move."""
        for mode, edit in enumerate([of_h, of_w]):
            self._products[mode] = edit(self._products[mode])
            self._peaks[mode] = edit(self._peaks[mode].sqrt()[:, None])[:, 0].square()
        w, h, moves = self.w.values, self.h.values, self.h.multipliers
        del self.w, self.h
        self.w, self.h = self._stack(of_w(w)), Stack(self.layout, of_h(h), of_h(moves))
        self.h.refresh_grams()
