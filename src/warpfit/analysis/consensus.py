"""Consensus NMF: the components that recur across many restarts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import euclidean_distances, silhouette_samples
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.nmf.options import (
    as_result,
    beta_of,
    operand_of,
    settings_of,
    source_of,
    warn_unless,
)
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision
from warpfit.runtime.warning import keeping_filters, warn
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.encode import encode
from warpfit.solvers.nmf.fit import Nmf
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.subspace import eigenpairs, unit_rows

_NEIGHBOUR_SHARE = 0.3  # of the restarts
_FARTHEST = 0.5  # a component's mean distance to those neighbours


@dataclass(eq=False, repr=False, kw_only=True)
class Consensus:
    """x ≈ usages @ components, with the most used component first."""

    components: Any  # (n_components, features), each of length 1
    usages: Any  # (samples, n_components)
    stability: np.ndarray  # each component's silhouette, up to 1
    labels: np.ndarray  # each sample's most used component, or -1 if it uses none
    rel_error: float
    sample_names: np.ndarray | None
    feature_names: np.ndarray | None

    def __repr__(self) -> str:
        return (
            f"Consensus(n_components={len(self.stability)}, rel_error={self.rel_error:.6g}, "
            f"least stability={self.stability.min():.3f})"
        )


def _coordinates(rows: Tensor) -> np.ndarray:
    """Points at the same distances as the float64 `rows`, in no more dimensions than points."""
    if len(rows) < rows.shape[1]:
        values, vectors = eigenpairs(rows @ rows.T)
        rows = vectors.T * values.clamp(min=0).sqrt()
    return rows.numpy(force=True)


def _recurring(distances: np.ndarray, rank: int, n_init: int) -> np.ndarray:
    neighbours = max(int(_NEIGHBOUR_SHARE * n_init), 1)
    nearest = np.sort(distances, 1)[:, 1 : neighbours + 1]
    kept = np.flatnonzero(nearest.mean(1) <= _FARTHEST)
    if len(kept) > rank:
        return kept
    warn("almost no component recurs across the restarts. Lower n_components, or raise n_init")
    return np.arange(len(distances))


def _clustered(
    pooled: Tensor, rank: int, n_init: int, rng: np.random.RandomState
) -> tuple[Tensor, np.ndarray]:
    """Each cluster's median at length 1, and its silhouette. Both are zero for an empty one."""
    medians, stability = pooled.new_zeros(rank, pooled.shape[1]), np.zeros(rank)
    pooled = pooled[pooled.any(1)]
    if len(pooled) < 2:
        return medians, stability
    points = _coordinates(pooled)
    distances = euclidean_distances(points)
    kept = _recurring(distances, rank, n_init)
    kmeans = KMeans(min(rank, len(kept) - 1), n_init=10, random_state=rng).fit(points[kept])
    clusters, scores = np.unique(kmeans.labels_), np.ones(len(kept))
    if len(clusters) > 1:
        scores = silhouette_samples(distances[kept][:, kept], kmeans.labels_, metric="precomputed")
    for cluster in clusters:
        members = pooled[kept[kmeans.labels_ == cluster]].sort(0).values
        medians[cluster] = members[len(members) // 2] + members[(len(members) - 1) // 2]
        stability[cluster] = scores[kmeans.labels_ == cluster].mean()
    return unit_rows(medians)[0], stability


def require_room_to_cluster(rank: int, n_init: int) -> None:
    """For the distances between all components."""
    require(24 * (rank * n_init) ** 2, torch.device("cpu"), "Lower n_init or n_components")


def consensus_nmf(
    x: Any,
    n_components: int,
    *,
    n_init: int = 50,
    beta_loss: str | float = "frobenius",
    tol: float = 1e-4,
    max_iter: int = 1000,
    dtype: Any = None,
    precision: Precision = "highest",
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
    random_state: Any = None,
    progress: bool | None = None,
) -> Consensus:
    """Fit NMF to `x (samples, features)` from `n_init` random starts, and keep what recurs.

    The components of all fits are pooled and clustered. Each cluster's median is a component, and
    the usages are fitted to those. The options are those of `NMF`. See docs/nmf.md.
    """
    rank = checks.at_least(n_components, "n_components", 1)
    n_init, rng = checks.starts(n_init, 2), legacy_generator(random_state)
    settings = settings_of("cd" if beta_of(beta_loss) == 2 else "mu", beta_loss, tol, max_iter)
    source = source_of(x, "x")
    if source.shards.mode is not None:
        raise ValueError("a consensus cannot take sharded data. Use one process, which streams it")
    require_room_to_cluster(rank, n_init)
    chosen = source.device_for(device, rank, n_init * settings.likely_sweeps)
    placement = source.placement(dtype, chosen, precision, max_memory)
    with working_on(chosen):
        operand = operand_of(source, placement, rank, settings)
        warn_of_unseen_slices(operand, source, [0, 1])
        found, converged = {}, 0
        method = Nmf(Problem(operand, settings), rank, n_init, "random", rng)
        for fitted in Driver(progress).each(method):
            found[fitted.number] = unit_rows(fitted.factors[1].double())[0]
            converged += fitted.converged
        warn_unless(2 * converged >= n_init, settings)
        pooled = torch.cat([found.pop(number) for number in range(n_init)])
        with keeping_filters("Number of distinct clusters"):
            components, stability = _clustered(pooled, rank, n_init, rng)

        problem, fitted = encode(operand, settings, components, progress)
        rel_error = problem.rel_error(fitted.factors)
        usages = problem.in_users_units(fitted.factors[0], 0)
        order = usages.sum(1).argsort(descending=True, stable=True)
        usages = as_result(usages[order].T, operand.dtype)
        return Consensus(
            components=like(components[order].to(operand.dtype), x),
            usages=like(usages, x),
            stability=stability[order.numpy(force=True)],
            labels=usages.argmax(1).where(usages.any(1), -1).numpy(force=True),
            rel_error=rel_error,
            sample_names=source.labels[0],
            feature_names=source.labels[1],
        )
