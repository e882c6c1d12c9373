"""Many random starts of several ranks, of which only the components are wanted.

It is for the squared error of complete data, with no penalty.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.partitioned import SlabbedOperand
from warpfit.data.operands.protocols import NmfOperand
from warpfit.data.operands.stream import spare_memory
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda.graph import Graphs
from warpfit.runtime.device import is_gpu
from warpfit.solvers.driver import Method, Step
from warpfit.solvers.nmf.ensemble.descent import Descent
from warpfit.solvers.nmf.ensemble.increments import DescentByIncrements, repays_increments
from warpfit.solvers.nmf.ensemble.slabs import DescentBySlabs, DescentFromHost, by_samples
from warpfit.solvers.nmf.ensemble.stack import Layout
from warpfit.solvers.nmf.fit import OVERFLOW, PLAIN, REMEDY
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.start import PERIOD, random_starts
from warpfit.solvers.nmf.stopping import CHECK_INTERVAL, Stopping

_MOST_COLUMNS, _MOST_COLUMNS_ON_CPU = 1 << 14, 1 << 9  # of a wave; more would only take memory
_AMPLE_COLUMNS = 128
_HEAVY = 1e11  # multiplications of a product, beside which a new graph costs nothing
_HOST = torch.device("cpu")


class Start(NamedTuple):
    rank: int
    seed: int


class Found(NamedTuple):
    number: int  # its place among the starts
    components: Tensor  # (rank, features) on the host, at length 1 or 0
    converged: bool


def _wave_size(
    kind: type[Descent], operand: NmfOperand, ranks: np.ndarray, most_columns: float = math.inf
) -> int:
    """How many of the `ranks` fit side by side, in waves of even size. It may be 0."""
    columns = np.sort(ranks)[::-1].cumsum().tolist()  # at worst
    widest = _MOST_COLUMNS if is_gpu(operand.device) else _MOST_COLUMNS_ON_CPU
    size = max(int(np.searchsorted(columns, min(most_columns, widest), "right")), 1)
    while size and not operand.budget.make_room(kind.bytes_needed(operand, columns[size - 1])):
        size = size * 7 // 8
    return size and ceil_div(len(ranks), ceil_div(len(ranks), size))


def _plan_for_slabs(operand: SlabbedOperand, ranks: np.ndarray) -> tuple[type[Descent], int]:
    """The fewer bytes across the bus win. W on the device narrows a wave, but needs no copy."""
    on_device = _wave_size(DescentBySlabs, operand, ranks)
    if is_gpu(operand.device):
        column = operand.shape[0] * operand.dtype.itemsize
        on_host = _wave_size(DescentFromHost, operand, ranks, spare_memory(_HOST, None) / column)
        bytes_on_device = operand.pass_bytes / on_device if on_device else math.inf
        if on_host and operand.pass_bytes / on_host + column * ranks.mean() < bytes_on_device:
            return DescentFromHost, on_host
    return DescentBySlabs, on_device or 1


def _plan(operand: NmfOperand, ranks: np.ndarray) -> tuple[type[Descent], int]:
    """The quickest kind of descent that fits, and the size of its waves."""
    if slabbed := by_samples(operand):
        return _plan_for_slabs(slabbed, ranks)
    if repays_increments(operand, ranks.max()):
        size = _wave_size(DescentByIncrements, operand, ranks)
        if size == len(ranks) or size * ranks.max() >= _AMPLE_COLUMNS:
            return DescentByIncrements, size
    return Descent, _wave_size(Descent, operand, ranks) or 1


class Ensemble(Method[Found]):
    """Starts of one rank should be neighbours. Each takes the steps that it would in `Nmf`."""

    title, check_interval = "NMF iterations", CHECK_INTERVAL

    def __init__(self, problem: Problem, starts: Sequence[Start]) -> None:
        self._problem, self._starts, self._stopping = problem, starts, Stopping(problem)
        self.max_iter, self.n_init, self._done = problem.settings.max_iter, len(starts), 0
        operand, ranks = problem.operand, np.array([start.rank for start in starts])
        self._kind, self.wave_size = _plan(operand, ranks)
        columns = int(np.sort(ranks)[-self.wave_size :].sum())
        operand.budget.require(self._kind.bytes_needed(operand, columns), REMEDY)

    @property
    def note(self) -> str:  # type: ignore[override]
        return f"{self._done} of {self.n_init} starts done"

    @property
    def idle_share(self) -> float:  # type: ignore[override]
        operand = self._problem.operand
        work = math.prod(operand.shape) * self._descent.layout.columns
        return 1 / 8 if work >= _HEAVY or not operand.capturable else 1 / 2

    def start(self, numbers: range) -> None:
        """As `Nmf.start`."""
        super().start(numbers)
        vars(self).pop("_descent", None)  # the last wave's memory
        self._numbers, self.n_iter = np.array(numbers), min(PLAIN, self.max_iter)
        self._descent = self._first_descent(self._starts[numbers.start : numbers.stop])
        self._measures = np.zeros((2, len(numbers)))
        for done in range(self.n_iter):
            self._descent.iterate(relaxed=False)
            if not done:
                self._stopping.after_first(self._descent, self._measures)
        if self.n_iter < self.max_iter:
            self._descent.balance()

    def _first_descent(self, starts: Sequence[Start]) -> Descent:
        layout = Layout([start.rank for start in starts], self._problem.operand.device)
        seeds = (start.seed for start in starts)
        runs = [
            random_starts(self._problem, rank, [next(seeds) for _ in range(models)], PERIOD)
            for rank, models in layout.runs
        ]
        pattern, h = (torch.cat([run[mode].flatten(0, 1) for run in runs]) for mode in range(2))
        del runs
        return self._kind(self._problem, layout, pattern, h)

    def stepper(self, graphs: Graphs) -> Step:
        run: Callable[[int], None] = self._descent.runner(graphs)

        def step(count: int) -> None:
            run(count)
            met = self._stopping.descended(self._descent, self._measures)
            for status, converged in zip(self.statuses, met.tolist(), strict=True):
                status.converged = converged

        return step

    def finish(self, models: list[int]) -> Iterator[Found]:
        if not (rows := self._descent.components(models).cpu()).isfinite().all():
            raise ValueError(OVERFLOW)
        self._done += len(models)
        parts = rows.split(self._descent.layout.ranks[models].tolist())
        for model, components in zip(models, parts, strict=True):
            yield Found(int(self._numbers[model]), components, self.statuses[model].converged)

    def keep(self, models: list[int]) -> None:
        self._descent.keep(models)
        self._numbers, self._measures = self._numbers[models], self._measures[:, models]
        self.statuses = [self.statuses[model] for model in models]
