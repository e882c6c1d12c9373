"""Planted data for constraints, counts and ragged slices, and references for their fits."""

import numpy as np
from scipy.optimize import isotonic_regression

from tests.helpers import dense


def is_unimodal(factor):
    steps = np.diff(factor, axis=0)
    return not ((np.cumsum(steps < 0, 0) > 0) & (steps > 0)).any()


def best_unimodal(target, weights, least=-np.inf):
    """By trying every peak."""

    def part(rows, rising):
        if not len(target[rows]):
            return target[rows]
        return isotonic_regression(target[rows], weights=weights[rows], increasing=rising).x

    cuts = range(len(target) + 1)
    fits = [np.append(part(slice(i), True), part(slice(i, None), False)).clip(least) for i in cuts]
    return min(fits, key=lambda fit: weights @ (fit - target) ** 2)


def peaks(shape=(30, 12, 10), rank=3, noise=0.2, seed=0):
    """A tensor whose first mode has a bump for each component, and its factors."""
    rng = np.random.default_rng(seed)
    places = np.linspace(0, 1, shape[0])[:, None] - np.linspace(0.2, 0.8, rank)
    factors = [np.exp(-((places / 0.15) ** 2)), *(rng.random((n, rank)) for n in shape[1:])]
    x = dense(np.ones(rank), factors)
    return x + noise * np.sqrt(np.mean(x**2)) * rng.standard_normal(shape), factors


def counts(shape=(20, 15, 25), rank=3, mean=0.5, seed=0):
    """Poisson counts of skewed components, and their factors."""
    rng = np.random.default_rng(seed)
    factors = [rng.gamma(0.5, size=(size, rank)) for size in shape]
    factors = [factor / factor.mean(0) for factor in factors]
    return rng.poisson(dense(np.full(rank, mean / rank), factors)).astype(float), factors


def deviance(x, model, seen=True):
    with np.errstate(divide="ignore", invalid="ignore"):
        return 2 * np.where(seen, np.where(x > 0, x * np.log(x / model), 0) - x + model, 0).sum()


def ragged(slices=12, width=15, rank=3, noise=0.1, seed=0, rows=(8, 30)):
    """Slices, and their PARAFAC2 model as TensorLy has it."""
    rng = np.random.default_rng(seed)
    a, c = rng.uniform(0.2, 1.2, (slices, rank)), rng.standard_normal((width, rank))
    b = np.linalg.cholesky(0.3 + 0.7 * np.eye(rank)).T
    heights = rng.integers(*rows, slices)
    projections = [np.linalg.qr(rng.standard_normal((height, rank)))[0] for height in heights]
    clean = [projection @ b * own @ c.T for projection, own in zip(projections, a, strict=True)]
    spread = noise * np.sqrt(np.mean(np.concatenate(clean) ** 2))
    noisy = [x + spread * rng.standard_normal(x.shape) for x in clean]
    return noisy, (np.ones(rank), [a, b, c], projections)
