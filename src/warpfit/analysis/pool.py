"""The components of many NMF starts: pooled, clustered, and judged."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.operands.make.sparse import densified
from warpfit.data.operands.protocols import NmfOperand
from warpfit.estimators.nmf.options import operand_of
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import Budget, require
from warpfit.runtime.warning import warn
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.problem import Problem, Settings
from warpfit.solvers.nmf.search import random_fits
from warpfit.solvers.subspace import unit_rows

DENSITY_THRESHOLD = 0.5
_NEIGHBOUR_SHARE = 0.3  # of the starts
# The share of the cells that must be filled. A GPU's tensor cores need so many columns to gain.
_DENSE_FROM, _DENSE_FROM_ON_GPU, _WIDE = 0.15, 0.05, 128
_ENTRY_BYTES = 64  # to sort it and put it in its cell
_RUNS, _MOST_ROUNDS = 10, 100  # of k-means


def require_room_to_cluster(rank: int, n_init: int) -> None:
    """For the distances between all components."""
    require(24 * (rank * n_init) ** 2, torch.device("cpu"), "Lower n_init or n_components")


def operand_for(
    source: CheckedInput, placement: Placement, rank: int, n_init: int, settings: Settings
) -> NmfOperand:
    """Sparse data is held dense where the products of all the starts are quicker so, if it fits."""
    cells, (dtype, device, _, max_memory) = math.prod(source.shape), placement
    least = _DENSE_FROM_ON_GPU if is_gpu(device) and rank * n_init >= _WIDE else _DENSE_FROM
    may_be_dense = source.sparse and source.shards.mode is None and settings.beta == 2
    if may_be_dense and source.values.shape[0] >= least * cells:
        budget, size = Budget(device, max_memory), cells * dtype.itemsize
        if budget.make_room(4 * size + _ENTRY_BYTES * source.values.shape[0]):
            source = densified(source, placement)
            placement = placement._replace(max_memory=max_memory and max_memory - size)
    return operand_of(source, placement, rank, settings)


def pooled_components(
    problem: Problem, rank: int, n_init: int, rng: np.random.RandomState, driver: Driver
) -> tuple[Tensor, int]:
    """`(n_init, rank, features)` at length 1 or 0, and how many of the starts converged."""
    found, converged = {}, 0
    for fitted in random_fits(problem, rank, n_init, rng, driver):
        found[fitted.number] = unit_rows(fitted.factors[1].double())[0]
        converged += fitted.converged
    return torch.stack([found.pop(number) for number in range(n_init)]), converged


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
    """Of `components (n_init, rank, features)` at length 1. Those of zero are left out."""

    def __init__(self, components: Tensor) -> None:
        n_init, self.rank, _ = components.shape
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
            members = self._rows[np.flatnonzero(labels == cluster)].sort(0).values
            medians[cluster] = members[len(members) // 2] + members[(len(members) - 1) // 2]
            stability[cluster] = scores[labels[kept] == cluster].mean()
        return Clusters(labels, unit_rows(medians)[0], stability)
