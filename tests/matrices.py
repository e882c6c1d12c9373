"""Stacks of hard matrices, and the errors of their solves and factorisations in float64."""

import numpy as np
import torch

from tests.helpers import wide

COMPLEX = [torch.complex64, torch.complex128]


def gaussian(rng, shape, dtype):
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.is_complex else 0)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def _with_values(values, m, n, count, dtype, rng, hermitian):
    u, v = (np.linalg.qr(gaussian(rng, (count, size, min(m, n)), dtype))[0] for size in (m, n))
    return (u * values) @ adjoint(u if hermitian else v)


def _scales(dtype):
    return [1e-30, 1e30] + [1e-300, 1e300] * (dtype.to_real() == torch.float64)


def regular(n, count, dtype, positive=False):
    """By kind. The worst condition numbers leave the type one or two digits."""
    rng, least = np.random.default_rng(n), 30 * torch.finfo(dtype).eps
    spectra = {
        "well conditioned": np.linspace(1, 2, n),
        "ill conditioned": np.geomspace(1, least, n),
        "one small value": np.r_[np.ones(n - 1), least],
    }
    kinds = {
        name: _with_values(s, n, n, count, dtype, rng, positive) for name, s in spectra.items()
    }
    base, grades = kinds["well conditioned"], np.geomspace(1, 1e-6, n)[:, None]
    kinds |= {f"times {scale}": base * scale for scale in _scales(dtype)}
    kinds["graded"] = base * grades * (grades.T if positive else 1)
    if not positive:
        exchanges = np.eye(n)[np.argsort(rng.random((count, n)))]
        kinds |= {"exchanges": exchanges, "tiny pivots": exchanges + 1e-12 * base}
        kinds["Gaussian"] = gaussian(rng, (count, n, n), dtype)
    return kinds


def of_any_rank(m, n, count, dtype, hermitian=False):
    rng, k, eps = np.random.default_rng([m, n]), min(m, n), torch.finfo(dtype).eps
    spectra = {
        "graded": np.geomspace(1, eps, k),
        "all equal": np.ones(k),
        "two clusters": 1 + np.arange(k) % 2,
        "opposite": (-1.0) ** np.arange(k),
        "close": 1 + np.arange(k) * eps**0.5,
        "rank 1": np.arange(k) == 0,
        "half rank": np.arange(k) * (np.arange(k) % 2),
    }
    kinds = {
        name: _with_values(s, m, n, count, dtype, rng, hermitian) for name, s in spectra.items()
    }
    base = gaussian(rng, (count, m, n), dtype)
    kinds |= {"Gaussian": base, "zero": 0 * base, "ones": 0 * base + 1}
    kinds |= {"sparse": base * (rng.random(base.shape) < 0.2), "whole": base.round()}
    kinds |= {f"times {scale}": base * scale for scale in _scales(dtype)}
    return {name: x + adjoint(x) for name, x in kinds.items()} if hermitian else kinds


def stacked(kinds, dtype):
    return torch.from_numpy(np.stack([*kinds.values()])).to(dtype)


def _largest(x):
    return np.abs(x).max((-2, -1), keepdims=True)


def _norm(x):
    return np.linalg.norm(x, axis=(-2, -1))


def solve_error(a, b, x):
    """The backward error, which is that of the worst column."""
    a, b, x = wide(a), wide(b), wide(x)
    a, x = a / _largest(a), x * _largest(a)
    residual, size = (np.linalg.norm(y, axis=-2) for y in (a @ x - b, x))
    return (residual / size).max(-1) / _norm(a)


def product_error(a, left, middle, right):
    a = wide(a)
    scale = np.where(_largest(a) > 0, _largest(a), 1)
    rebuilt = (wide(left) * (wide(middle)[..., None, :] / scale)) @ wide(right)
    return _norm(rebuilt - a / scale) / np.maximum(_norm(a / scale), 1)


def orthogonality_error(columns):
    columns = wide(columns)
    return _largest(adjoint(columns) @ columns - np.eye(columns.shape[-1]))[..., 0, 0]


def errors(library, job, a, b=None):
    """Each matrix's errors, by name, when `job` is done by `wf.linalg` or `torch.linalg`."""
    own = library is not torch.linalg
    if job == "eigh":
        values, vectors = library.eigh(a)
        assert (values[..., 1:] >= values[..., :-1]).all()
        rebuilt = product_error(a, vectors, values, vectors.mH)
        return {"backward": rebuilt, "orthogonality": orthogonality_error(vectors)}
    if job == "svd":
        u, s, vh = library.svd(a) if own else library.svd(a, full_matrices=False)
        assert (s[..., 1:] <= s[..., :-1]).all()
        assert (s >= 0).all()
        sides = np.maximum(orthogonality_error(u), orthogonality_error(vh.mH))
        return {"backward": product_error(a, u, s, vh), "orthogonality": sides}
    if job == "cholesky":
        factor = library.cholesky(a)
        assert not factor.triu(1).any()
        return {"backward": product_error(a, factor, np.ones(a.shape[-1]), factor.mH)}
    if job == "inv":
        eye = torch.eye(a.shape[-1], dtype=a.dtype).expand_as(a)
        return {"backward": solve_error(a, eye, library.inv(a) if own else library.solve(a, eye))}
    options = {"assume_a": "pos"} if own and job == "solve_positive" else {}
    return {"backward": solve_error(a, b, library.solve(a, b, **options))}
