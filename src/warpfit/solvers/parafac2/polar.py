"""The best projections for a model: each P_k is the polar factor of Z_k diag(a_k) Bᵀ.

With Z_kᵀ Z_k = L Lᵀ, that is Z_k L⁻ᵀ O, where O is the polar factor of Lᵀ diag(a_k) Bᵀ. So the
condition of a_k and of B is never squared. All is in float64, with a batch of models and slices.
"""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import ragged, small_linalg
from warpfit.ops.dispatch import spec_on
from warpfit.ops.ragged.config import JITTER, LEAST_LOADING
from warpfit.ops.ragged.runs import Runs
from warpfit.ops.row_step.config import TINY
from warpfit.ops.staging import LARGEST

_MANY = 256  # matrices, which repay a CPU's compiled loops
_LONG_STEPS, _STEPS, _STRETCH = 32, 6, 1.5
_NEARLY = 1e-5  # orthonormal, so that three terms of a series finish the job


def has_kernels(rank: int, device: torch.device) -> bool:
    kernels = ("ragged", "elimination", "jacobi")
    return rank <= LARGEST and all(spec_on(name, device, torch.float64) for name in kernels)


def _is_ours(matrices: Tensor) -> bool:
    """Whether they go to `small_linalg`."""
    if matrices.is_cpu and matrices.shape[0] * matrices.shape[1] >= _MANY:
        return matrices.shape[2] <= LARGEST
    return has_kernels(matrices.shape[2], matrices.device)


def roots_of(grams: Tensor) -> Tensor:
    """Each slice's L."""
    grams = grams.clone()
    grams.diagonal(0, 2, 3).mul_(1 + JITTER).add_(TINY)
    if _is_ours(grams):
        return small_linalg.run_once("cholesky", grams)[0]
    return torch.linalg.cholesky_ex(grams).L


def by_newton_schulz(matrices: Tensor) -> Tensor:
    """Polar factors from products alone, since cuSOLVER takes large SVDs one at a time.

    A stretched step makes small singular values 2.25 times as large, and keeps all under 1.
    """
    x = matrices.flatten(0, 1)
    x = x / x.abs().sum((1, 2), keepdim=True).clamp(min=TINY)
    for stretch in [_STRETCH] * _LONG_STEPS + [1.0] * _STEPS:
        x = torch.baddbmm(x, x, x.mT @ x, beta=1.5 * stretch, alpha=-(stretch**3) / 2)
    return x.view(matrices.shape)


def rotations(roots: Tensor, loadings: Tensor, b: Tensor) -> Tensor:
    """Each slice's O, from `loadings (models, slices, rank)` that include the weights."""
    shares = loadings / loadings.abs().amax(2, keepdim=True).clamp(min=TINY) + LEAST_LOADING
    matrices = (roots.mT * shares[:, :, None]) @ b[:, None]
    if _is_ours(matrices):
        left, _, right = small_linalg.run_once("svd", matrices)
    elif matrices.is_cpu:
        left, _, right = torch.linalg.svd(matrices)
    else:
        return by_newton_schulz(matrices)
    return left @ right


def bases(roots: Tensor, turns: Tensor) -> Tensor:
    """L⁻ᵀ O, which takes Z_k to P_k."""
    if _is_ours(roots):
        return small_linalg.run_once("solve", roots.mT, turns)[0]
    return torch.linalg.solve_triangular(roots.mT, turns, upper=True)


def orthonormal(z: Tensor, loadings: Tensor, b: Tensor, runs: Runs) -> Tensor:
    """One model's projections `(1, rank, rows)`, complete even where a slice has too low a rank."""
    roots, identity = (
        roots_of(ragged.grams(z, runs)),
        torch.eye(z.shape[1], dtype=b.dtype, device=z.device),
    )
    rows = ragged.products(z.double(), bases(roots, rotations(roots, loadings, b)), runs)
    errors = ((grams := ragged.grams(rows, runs)) - identity).abs().sum(3).amax(2)[0]
    if len(short := np.flatnonzero(~(errors.numpy(force=True) < _NEARLY))):
        for size in np.unique(runs.sizes[short]):
            places = runs.starts[short[runs.sizes[short] == size], None] + np.arange(size)
            index = torch.from_numpy(places).to(z.device)
            own = rows[0][:, index].permute(1, 2, 0).cpu()
            left, _, right = torch.linalg.svd(own, full_matrices=False)
            rows[0][:, index] = (left @ right).permute(2, 0, 1).to(z.device)
        grams = ragged.grams(rows, runs)
    excess = grams - identity
    return ragged.products(rows, identity - excess / 2 + 3 / 8 * excess @ excess, runs)
