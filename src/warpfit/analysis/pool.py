"""The components of many NMF starts: pooled, clustered, and judged."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.protocols import NmfOperand
from warpfit.runtime.memory import Budget, require
from warpfit.runtime.warning import warn
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.encode import encode
from warpfit.solvers.nmf.ensemble import Start
from warpfit.solvers.nmf.ensemble.slabs import by_samples
from warpfit.solvers.nmf.problem import Problem, Settings
from warpfit.solvers.nmf.search import random_fits
from warpfit.solvers.subspace import unit_rows

DENSITY_THRESHOLD = 0.5
_NEIGHBOUR_SHARE = 0.3  # of the starts
_RUNS, _MOST_ROUNDS = 10, 100  # of k-means


def require_room_to_cluster(rank: int, n_init: int) -> None:
    """For the distances between all components."""
    require(24 * (rank * n_init) ** 2, torch.device("cpu"), "Lower n_init or n_components")


def pooled_components(
    problem: Problem, rngs: dict[int, np.random.RandomState], n_init: int, driver: Driver
) -> tuple[dict[int, Tensor], int]:
    """For each rank, `(n_init, rank, features)` at length 1 or 0; and how many starts converged."""
    seeds = {rank: rng.randint(2**31, size=n_init).tolist() for rank, rng in rngs.items()}
    starts = [Start(rank, seed) for rank in rngs for seed in seeds[rank]]
    features, dtype, converged = problem.operand.shape[1], problem.operand.dtype, 0
    pooled = {r: torch.empty(n_init, r, features, dtype=dtype, device="cpu") for r in rngs}
    for found in random_fits(problem, starts, driver):
        pooled[starts[found.number].rank][found.number % n_init] = found.components
        converged += found.converged
    return pooled, converged


def usages_of(
    operand: NmfOperand, settings: Settings, components: Tensor, progress: bool | None
) -> tuple[Tensor, float]:
    """The best `(rank, samples)` in float64, and their relative error."""

    def fitted_to(own: NmfOperand) -> tuple[Tensor, float]:
        problem, fitted = encode(own, settings, components.to(own.device), progress)
        squares = problem.rel_error(fitted.factors) ** 2 * own.squared_norm
        return problem.in_users_units(fitted.factors[0], 0), squares

    if (slabbed := by_samples(operand)) and settings.solver == "cd" and not operand.missing:
        # They gather on the host, outside the budget, so that it does not limit the samples.
        usages = torch.empty(len(components), operand.shape[0], dtype=torch.float64, device="cpu")
        squares = 0.0
        for first, part in slabbed.parts():
            part.operand.exponent = operand.exponent
            own, own_squares = fitted_to(part.operand)
            usages[:, first : first + own.shape[1]], squares = own, squares + own_squares
            del part  # before the next is made
    else:
        usages, squares = fitted_to(operand)
    return usages, math.sqrt(squares / (operand.squared_norm or 1))


def _plus_plus(squares: np.ndarray, count: int, rng: np.random.RandomState) -> list[int]:
    """Greedy k-means++, from the squared distances between all points."""
    chosen = [rng.randint(len(squares))]
    closest = squares[chosen[0]]
    for _ in range(count - 1):
        draws = rng.uniform(size=2 + int(math.log(count))) * closest.sum()
        candidates = closest.cumsum().searchsorted(draws).clip(max=len(squares) - 1)
        chosen.append(candidates[np.minimum(squares[candidates], closest).sum(1).argmin()])
        closest = np.minimum(closest, squares[chosen[-1]])
    return chosen


def _shares(labels: np.ndarray, count: int) -> np.ndarray:
    """`(..., clusters, points)`: the weights that average over each cluster."""
    members = labels[..., None, :] == np.arange(count)[:, None]
    return members / members.sum(-1, keepdims=True).clip(min=1)


def _kmeans(squares: np.ndarray, count: int, rng: np.random.RandomState) -> np.ndarray:
    """The labels of the best run. It needs only the distances, however many the features."""
    labels = squares[[_plus_plus(squares, count, rng) for _ in range(_RUNS)]].argmin(1)
    for _ in range(_MOST_ROUNDS):
        shares = _shares(labels, count)
        means = (shares.reshape(-1, len(squares)) @ squares).reshape(shares.shape)
        to_centres = means - (means * shares).sum(2, keepdims=True) / 2
        to_centres[~shares.any(2)] = np.inf
        labels, before = to_centres.argmin(1), labels
        if np.array_equal(labels, before):
            break
    return labels[to_centres.min(1).sum(1).argmin()]


def _silhouettes(distances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of each point: 0 if it is alone in its cluster, and 1 if there is no other cluster."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return np.ones(len(labels))
    means, own = _shares(labels, len(sizes)) @ distances, (labels, np.arange(len(labels)))
    within = means[own] * (sizes / (sizes - 1).clip(min=1))[labels]
    means[own] = np.inf
    between = means.min(0)
    return (between - within) / np.maximum(between, within).clip(min=1e-300) * (sizes > 1)[labels]


def _doubled_medians(rows: Tensor) -> Tensor:
    """Of each column. On a CPU, NumPy sorts many times faster."""
    rising = torch.from_numpy(np.sort(rows.numpy(), 0)) if rows.is_cpu else rows.sort(0).values
    return rising[len(rows) // 2] + rising[(len(rows) - 1) // 2]


class Clusters(NamedTuple):
    """An empty cluster has a median and a stability of zero."""

    labels: np.ndarray  # of the pool's components; -1 for an outlier
    medians: Tensor  # (rank, features) at length 1
    stability: np.ndarray  # each cluster's mean silhouette

    @property
    def silhouette(self) -> float:
        """The mean over all members."""
        members = self.labels[self.labels >= 0]
        return float(self.stability[members].mean()) if len(members) else 0.0


class Pool:
    """Of `components (n_init, rank, features)` at length 1. Those of zero are left out.

    It works on the device of a `budget` that has room.
    """

    def __init__(self, components: Tensor, budget: Budget | None = None) -> None:
        n_init, self.rank, features = components.shape
        if budget and budget.make_room(24 * n_init * self.rank * (features + n_init * self.rank)):
            components = components.to(budget.device)
        rows = components.flatten(0, 1).double()
        self._rows = rows = rows[rows.any(1)]
        self.distances = np.sqrt((2 - 2 * rows @ rows.T).numpy(force=True).clip(min=0))
        np.fill_diagonal(self.distances, 0)
        count = min(max(int(_NEIGHBOUR_SHARE * n_init), 1), len(rows) - 1)
        # Each component's mean distance to its nearest neighbours.
        self.isolation = np.sort(self.distances, 1)[:, : count + 1].sum(1) / max(count, 1)

    def _recurring(self, threshold: float) -> np.ndarray:
        if len(kept := np.flatnonzero(self.isolation <= threshold)) > self.rank:
            return kept
        if threshold < math.inf:
            warn("almost no component recurs. Lower n_components, or raise n_init")
        return np.arange(len(self._rows))

    def clusters(self, threshold: float, rng: np.random.RandomState) -> Clusters:
        """Of the components whose `isolation` is within `threshold`."""
        labels, stability = np.full(len(self._rows), -1), np.zeros(self.rank)
        medians = self._rows.new_zeros(self.rank, self._rows.shape[1])
        if len(labels) < 2:
            return Clusters(labels, medians, stability)
        kept = self._recurring(threshold)
        distances = self.distances[np.ix_(kept, kept)]
        labels[kept] = _kmeans(distances**2, min(self.rank, len(kept) - 1), rng)
        scores = _silhouettes(distances, labels[kept])
        for cluster in np.unique(labels[kept]):
            members = self._rows[np.flatnonzero(labels == cluster)]
            medians[cluster] = _doubled_medians(members)
            stability[cluster] = scores[labels[kept] == cluster].mean()
        return Clusters(labels, unit_rows(medians)[0], stability)
