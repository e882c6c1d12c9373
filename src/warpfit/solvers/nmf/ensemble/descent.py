"""Coordinate descent on a wave of models, whose products share each pass over the data."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.protocols import NmfOperand
from warpfit.ops import nmf_update
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate
from warpfit.ops.nnls import LARGEST_RANK
from warpfit.runtime.cuda.graph import Graphs, Replay
from warpfit.solvers.nmf.ensemble.stack import Layout, Stack, padded
from warpfit.solvers.nmf.problem import Problem, product
from warpfit.solvers.nmf.start import repeated
from warpfit.solvers.nmf.steps import rule_for

Edit = Callable[[Tensor], Tensor]  # from a factor's rows, or rows in proportion to them


class Descent:
    """For any complete operand. It starts from `h` and the `pattern` that W repeats."""

    def __init__(self, problem: Problem, layout: Layout, pattern: Tensor, h: Tensor) -> None:
        self._problem, self._operand, self.layout = problem, problem.operand.local, layout
        self._rules = {r: [rule_for(problem, r, mode) for mode in range(2)] for r, _ in layout.runs}
        self.w, self.h = self._first_stacks(pattern, h)

    @staticmethod
    def bytes_needed(operand: NmfOperand, columns: int) -> int:
        """Values, units and products, and for H the start and a copy in float64."""
        (samples, features), width = operand.shape, padded(columns, operand.device)
        factors = width * (2 * samples + 6 * features) * operand.dtype.itemsize
        return factors + operand.mttkrp_workspace(width, [0, 1])

    def _first_stacks(self, pattern: Tensor, h: Tensor) -> tuple[Stack, Stack]:
        nmf_update.compile_descents(self._rules, h, moves=False)
        return self._stack(self._first_w(pattern)), self._stack_of_h(h)

    def _first_w(self, pattern: Tensor) -> Tensor:
        shards = self._operand.shards
        size = shards.size if shards.mode == 0 else self._operand.shape[0]
        return repeated(pattern, shards.first, size)

    def _stack(self, values: Tensor) -> Stack:
        width = padded(len(values), values.device)
        return Stack(self.layout, values, values.new_empty(width, values.shape[1]))

    def _stack_of_h(self, values: Tensor) -> Stack:
        """W is updated first, so only H needs its Gram matrices and units beforehand."""
        (h := self._stack(values)).refresh_grams()
        h.normalise()
        return h

    def _rules_for(self, mode: int, *, relaxed: bool) -> list[FactorUpdate]:
        rules = [self._rules[rank][mode] for rank, _ in self.layout.runs]
        return rules if relaxed else [rule._replace(step=1.0) for rule in rules]

    def _update(self, own: Stack, products: Tensor, mode: int, *, relaxed: bool) -> None:
        other, scale = (self.h, self.w)[mode], self._problem.loss.scale
        rules = self._rules_for(mode, relaxed=relaxed)
        runs = zip(own.runs, other.runs, self.layout.split(products), rules, strict=True)
        for mine, theirs, part, rule in runs:
            nmf_update.least_squares(
                Factor(*mine), Factor(*theirs), part, scale, rule, crowded=True
            )

    def iterate(self, *, relaxed: bool) -> None:
        operand, w, h = self._operand, self.w, self.h
        self._update(w, product(operand, h.multipliers, 0), 0, relaxed=relaxed)
        if operand.shards.mode == 0:  # each process has taken its own slices for the whole of W
            w.grams.copy_(operand.shards.all_reduce(w.grams))
            w.normalise()
        self._update(h, product(operand, w.multipliers, 1), 1, relaxed=relaxed)

    def _replay(self, graphs: Graphs, step: Callable[[], None], workspace: int = 0) -> Replay:
        capture = self._operand.capturable and self.layout.ranks.max() <= LARGEST_RANK
        return graphs.replay(step, self._operand.device, capture=capture, workspace=workspace)

    def runner(self, graphs: Graphs) -> Callable[[int], None]:
        """A function that makes so many relaxed iterations."""
        workspace = self._operand.mttkrp_workspace(len(self.h.multipliers), [0, 1])
        replay = self._replay(graphs, partial(self.iterate, relaxed=True), workspace)

        def run(count: int) -> None:
            for _ in range(count):
                replay()

        return run

    def gradient_norms(self) -> np.ndarray:
        """As `Steps.gradient_norms`."""
        shards = self._operand.shards
        both = shards.all_reduce(self.w.gradient_norms, 0) + self.h.gradient_norms
        return shards.group.agreed(both).numpy(force=True).T

    def components(self, models: list[int]) -> Tensor:
        """Those models' rows of H at length 1, or 0 where W has none of them."""
        places = self.layout.places_of(models)
        scales = (self.h.inverse_lengths * (self.w.lengths > 0))[places]
        return self.h.values[places, : self._operand.shape[1]].mul_(scales)

    def _edit(self, of_w: Edit, of_h: Edit) -> None:
        """After this, the stacks have the present layout."""
        values = self.w.values, self.h.values
        del self.w, self.h
        self.w, self.h = self._stack(of_w(values[0])), self._stack_of_h(of_h(values[1]))

    def keep(self, models: list[int]) -> None:
        places = self.layout.places_of(models)
        self.layout = Layout(self.layout.ranks[models].tolist(), self.layout.device)
        self._edit(lambda rows: rows[places], lambda rows: rows[places])

    def balance(self) -> None:
        """As `steps.balanced`."""
        ratios = self.h.lengths.sqrt() * self.w.inverse_lengths.sqrt()
        shifts = ratios.where(ratios > 0, torch.ones_like(ratios)).to(self._operand.dtype)
        self._edit(lambda rows: rows.mul_(shifts), lambda rows: rows.div_(shifts))
