"""Data for NMF, and float64 references that share no code with warpfit. NaN is missing."""

import numpy as np


def planted(samples=60, features=40, rank=4, *, noise=0.0, seed=0):
    """Its factors have zeros, which makes them unique."""
    rng = np.random.default_rng(seed)
    w, h = (rng.random(s) * (rng.random(s) < 0.6) for s in [(samples, rank), (rank, features)])
    return w @ h + noise * rng.random((samples, features))


def divergence_of(x, model, beta):
    x, model = (part[~np.isnan(x)] for part in (x, model))
    ratio = np.divide(x, model, out=np.ones_like(model), where=x > 0)
    if beta == 1:
        return (x * np.log(ratio) - x + model).sum()
    if beta == 0:
        return (ratio - np.log(ratio) - 1).sum()
    return (model**beta * (np.where(x > 0, ratio**beta - beta * ratio, 0) + beta - 1)).sum() / (
        beta * (beta - 1)
    )


def quotient_sums(x, w, h, beta, axis):
    """The numerator and denominator, `(rank, size)`, of the update of `w` (axis 0) or `h`."""
    model = w @ h
    terms = [np.nan_to_num(x) * model ** (beta - 2), ~np.isnan(x) * model ** (beta - 1)]
    return [w.T @ term if axis else h @ term.T for term in terms]


RULES = [
    {"solver": "cd"},
    {"solver": "mu"},
    {"solver": "mu", "beta_loss": 1},
    {"solver": "additive"},
    {"solver": "additive", "beta_loss": 1},
    {"solver": "mu", "beta_loss": 0.5},
]
