"""Lloyd's rounds: each sample goes to its nearest centre, and each centre to its samples' mean."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.ops.clusters import cluster_sums, squared_errors
from warpfit.ops.dispatch import can_capture
from warpfit.ops.distances import nearest, prepare
from warpfit.ops.distances.points import NOISE, Points
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.driver import Driver, Method, Step

ROUND_BYTES = 64  # for each sample: its label, and the sort by label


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
        self._centres = x.values.new_zeros(count, x.values.shape[1])
        self._before = torch.zeros_like(self._centres)
        self._labels = x.values.new_zeros(len(x), dtype=torch.int32)
        self._empty = x.values.new_zeros(count, 1, dtype=torch.bool)
        self._summary = x.values.new_zeros(2)  # the squared shift, and whether a cluster is empty
        workspace, device = ROUND_BYTES * len(x) + 4 * self._centres.nbytes, x.values.device
        self._replay = graphs.replay(
            self._round, device, capture=can_capture(device), workspace=workspace
        )

    def start(self, numbers: range) -> None:
        super().start(numbers)
        self._centres.copy_(self._start())

    def _assign(self, centres: Tensor) -> None:
        self._labels.copy_(nearest(self._x, prepare(centres, self._x.precision)))

    def _average(self) -> None:
        sums, totals = cluster_sums(self._x.values, self._labels, len(self._centres), self._weights)
        torch.eq(totals, 0, out=self._empty)
        torch.where(self._empty, self._before, sums / totals, out=self._centres)
        self._summary[0] = (self._centres - self._before).square_().sum()
        self._summary[1] = self._empty.any()

    def _round(self) -> None:
        self._before.copy_(self._centres)
        self._assign(self._centres)
        self._average()

    def _refill(self) -> None:
        """Empty clusters take the samples that are furthest from their centres."""
        errors = squared_errors(self._x.values, self._before, self._labels)
        errors *= errors > (NOISE * torch.finfo(errors.dtype).eps) ** 2 * self._x.norms
        if self._weights is not None:
            errors *= self._weights > 0
        empty = self._empty[:, 0].nonzero()[: int(errors.count_nonzero()), 0]
        self._labels[errors.topk(len(empty)).indices] = empty.int()
        self._average()

    def _step(self, count: int) -> None:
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
        self._assign(model.centres)
        errors = squared_errors(self._x.values, model.centres, self._labels).double()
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
    return tol and tol * float(x.norms.mean() - x.values.mean(0).square().sum()) / features
