"""The loadings of new slices, with b and c fixed."""

import torch
from torch import Tensor

from warpfit.solvers.loadings import solve_rows
from warpfit.solvers.parafac2 import polar
from warpfit.solvers.parafac2.slices import Projected

_MOST_STEPS, _SETTLED = 2000, 1e-9


def loadings_of(data: Projected, b: Tensor, c: Tensor, ridge: float, nonnegative: bool) -> Tensor:
    """`(slices, rank)`, times the weights. `b` and `c` are float64 rows of length 1.

    It reads the data once, and then alternates between the projections and the loadings.
    """
    roots = data.roots(c)
    normal = (b @ b.T) * (c @ c.T) + ridge * torch.eye(len(b), dtype=b.dtype, device=b.device)
    # With no noise, the scores on c have the Gram matrix diag(a) BᵀB diag(a).
    unmixed = torch.linalg.pinv(c @ c.T, hermitian=True) @ roots[0]
    loadings = unmixed.norm(dim=2)
    if not nonnegative:
        agreements = (unmixed @ unmixed.mT * (b @ b.T)).cpu()
        agreements /= agreements.diagonal(0, 1, 2).amax(1).clamp(min=1e-290)[:, None, None]
        agreements.diagonal(0, 1, 2).zero_()
        loadings = loadings.copysign(torch.linalg.eigh(agreements)[1][..., -1].to(b.device))
    for _ in range(_MOST_STEPS):
        crossed = roots @ polar.rotations(roots, loadings[None], b[None])
        last, loadings = loadings, solve_rows(normal[None], (crossed[0] * b).sum(2), nonnegative, 0)
        if ((loadings - last).norm(dim=1) <= _SETTLED * last.norm(dim=1)).all():
            break
    return loadings.where(loadings.sum(1, keepdim=True) >= 0, -loadings)
