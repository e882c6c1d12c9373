"""Lloyd's rounds: each sample goes to its nearest centre, and each centre to its samples' mean."""

from collections.abc import Callable, Iterable
from contextlib import closing

import torch
from torch import Tensor

from warpfit.ops.clusters import cluster_sums, squared_errors
from warpfit.ops.distances import nearest, prepare
from warpfit.ops.distances.points import NOISE, Points
from warpfit.runtime.cuda.graph import Replay
from warpfit.runtime.progress import progress_bar

ROUND_BYTES = 64  # for each sample: its label, and the sort by label


class _Rounds:
    """The state that a graph works on."""

    def __init__(self, x: Points, weights: Tensor | None, count: int) -> None:
        self._x, self._weights = x, weights
        self.centres = x.values.new_zeros(count, x.values.shape[1])
        self._before = torch.zeros_like(self.centres)
        self._labels = x.values.new_zeros(len(x), dtype=torch.int32)
        self._empty = x.values.new_zeros(count, 1, dtype=torch.bool)
        self._news = x.values.new_zeros(2)  # the squared shift, and whether a cluster is empty

    def _assign(self) -> None:
        self._labels.copy_(nearest(self._x, prepare(self.centres, self._x.precision)))

    def _average(self) -> None:
        sums, totals = cluster_sums(self._x.values, self._labels, len(self.centres), self._weights)
        torch.eq(totals, 0, out=self._empty)
        torch.where(self._empty, self._before, sums / totals, out=self.centres)
        self._news[0] = (self.centres - self._before).square_().sum()
        self._news[1] = self._empty.any()

    def step(self) -> None:
        self._before.copy_(self.centres)
        self._assign()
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

    def shift(self) -> float:
        """Finish a step."""
        shift, any_empty = self._news.tolist()
        if any_empty:
            self._refill()
            return self._news[0].item()
        return shift

    def inertia(self) -> float:
        self._assign()
        errors = squared_errors(self._x.values, self.centres, self._labels).double()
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
    rounds, device = _Rounds(x, weights, count), x.values.device
    workspace = ROUND_BYTES * len(x) + 4 * rounds.centres.nbytes
    replay = Replay(rounds.step, device, capture=x.values.is_cuda, workspace=workspace)

    def results(update: Callable[[int, str], None]) -> Iterable[tuple[float, Tensor, int]]:
        for run in range(runs):
            rounds.centres.copy_(start())
            for done in range(1, max_iter + 1):
                replay()
                update(run * max_iter + done, "")
                if rounds.shift() <= tolerance:
                    break
            yield rounds.inertia() if runs > 1 else 0.0, rounds.centres.clone(), done

    with closing(replay), progress_bar("k-means", runs * max_iter, progress) as update:
        return min(results(update), key=lambda result: result[0])[1:]


def tolerance_for(x: Points, features: int, tol: float) -> float:
    """scikit-learn's `tol` is in units of the features' mean variance."""
    return tol and tol * float(x.norms.mean() - x.values.mean(0).square().sum()) / features
