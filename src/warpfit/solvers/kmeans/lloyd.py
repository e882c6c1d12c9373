"""Lloyd's rounds: each sample goes to its nearest centre, and each centre to its samples' mean."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.ops.clusters import ClusterSums, squared_errors
from warpfit.ops.dispatch import runs_loops
from warpfit.ops.distances import can_replay, nearest, prepare_for
from warpfit.ops.distances.points import NOISE, Points
from warpfit.runtime.cpu.threads import CELL_COST
from warpfit.runtime.cpu.views import library_and_views
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.driver import Driver, Method, Step

ROUND_BYTES = 16  # for each sample: its new label, and its place in a list of near ties
_SMALL_ROUND = 1 << 24  # multiplications. On a CPU, such rounds go in one compiled call
_SMALL_ROUNDS_AT_ONCE = 100


class _Run(NamedTuple):
    centres: Tensor
    n_iter: int


class _Lloyd(Method[_Run]):
    """Runs take turns in the same tensors, so one of the `graphs` serves them all."""

    title = "k-means"

    def __init__(
        self,
        x: Points,
        weights: Tensor | None,
        count: int,
        start: Callable[[], Tensor],
        tolerance: float,
        graphs: Graphs,
    ) -> None:
        self._x, self._weights, self._start, self._tolerance = x, weights, start, tolerance
        self._sums = ClusterSums(x, weights, count)
        self._centres = x.norms.new_zeros(count, x.values.shape[1])
        self._before = torch.zeros_like(self._centres)
        self._summary = x.norms.new_zeros(2)  # the squared shift, and the empty clusters
        work = len(x) * (x.values.shape[1] + CELL_COST) * (count + CELL_COST)
        if runs_loops(x.norms.device) and not x.is_sparse and work < _SMALL_ROUND:
            self.check_interval = _SMALL_ROUNDS_AT_ONCE
        workspace = ROUND_BYTES * len(x) + 64 * self._centres.numel()
        self._replay = graphs.replay(
            self._round, x.norms.device, capture=can_replay(x), workspace=workspace
        )

    def start(self, numbers: range) -> None:
        super().start(numbers)
        self._centres.copy_(self._start())

    def _nearest(self, centres: Tensor) -> Tensor:
        return nearest(self._x, prepare_for(self._x, centres))

    def _average(self, labels: Tensor) -> None:
        self._sums.assign(labels)
        self._sums.average(self._before, self._centres, self._summary)

    def _round(self) -> None:
        self._before.copy_(self._centres)
        self._average(self._nearest(self._centres))

    def _refill(self) -> None:
        """Empty clusters take the samples that are furthest from their centres."""
        labels = self._sums.labels.clone()
        errors = squared_errors(self._x.values, self._before, labels)
        errors *= errors > (NOISE * torch.finfo(errors.dtype).eps) ** 2 * self._x.norms
        if self._weights is not None:
            errors *= self._weights > 0
        empty = (self._sums.sums()[:, -1] == 0).nonzero()[: int(errors.count_nonzero()), 0]
        labels[errors.topk(len(empty)).indices] = empty.int()
        self._average(labels)

    def _step(self, count: int) -> None:
        if self.check_interval > 1:
            from warpfit.ops.small_fits.kmeans import rounds

            state = tuple(part.numpy() for part in (self._before, self._centres, self._summary))
            made = rounds(self._x.values.numpy(), self._sums.arrays, state, count, self._tolerance)
            self.n_iter -= count - made
        else:
            self._replay()
        shift, any_empty = self._summary.tolist()
        if any_empty:
            self._refill()
            shift = self._summary[0].item()
        self.statuses[0].converged = shift <= self._tolerance

    def stepper(self, graphs: Graphs) -> Step:
        return self._step

    def finish(self, models: list[int]) -> list[_Run]:
        return [_Run(self._centres.clone(), self.n_iter)]

    def loss(self, model: _Run) -> float:
        """The inertia."""
        errors = squared_errors(
            self._x.values, model.centres, self._nearest(model.centres)
        ).double()
        return float((errors if self._weights is None else errors * self._weights).sum())


def lloyd(
    x: Points,
    weights: Tensor | None,
    count: int,
    start: Callable[[], Tensor],
    *,
    runs: int = 1,
    max_iter: int,
    tolerance: float,
    progress: bool | None,
) -> tuple[Tensor, int]:
    """The centres of the best run, and its rounds. It stops at a squared shift of `tolerance`."""
    with Graphs() as graphs:
        method = _Lloyd(x, weights, count, start, tolerance, graphs)
        method.n_init, method.max_iter = runs, max_iter
        return Driver(progress).fit(method)[0]


def tolerance_for(x: Points, features: int, tol: float) -> float:
    """scikit-learn's `tol` is in units of the features' mean variance."""
    if not tol:
        return 0.0
    if x.is_sparse:
        sums = x.values.transposed.row_sums(x.values.transposed.values)
    else:
        sums = x.values.sum(0)
    _, (norms, totals) = library_and_views(x.norms, sums)
    return tol * float(norms.sum() - (totals * totals).sum() / len(x)) / (len(x) * features)
