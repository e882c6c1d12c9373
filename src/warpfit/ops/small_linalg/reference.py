from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.small_linalg.jobs import BY_ROTATIONS, DETERMINANTS, Job
from warpfit.runtime.device import widest_float


def _scale_of(a: Tensor) -> Tensor:
    """A power of two near each matrix's largest cell, since a library may square the cells."""
    largest = pad(a.abs().flatten(-2), (0, 1)).amax(-1, keepdim=True)  # of no cell too
    largest = largest.clamp(min=torch.finfo(a.dtype).tiny)
    return largest / (2 * largest.frexp().mantissa)


def _attempt(job: Job, a: Tensor, *b: Tensor) -> tuple[list[Tensor], Tensor]:
    """The results, and which matrices failed."""
    if job in BY_ROTATIONS:
        a = a.tril() if job == "eigh" else a
        failed = ~a.isfinite().all((-2, -1))
        a = a.masked_fill(failed[..., None, None], 0)
        scale = _scale_of(a)
        if job == "eigh":
            values, vectors = torch.linalg.eigh(a / scale[..., None])
            return [values * scale, vectors], failed
        u, s, vh = torch.linalg.svd(a / scale[..., None], full_matrices=False)
        return [u, s * scale, vh], failed
    if job == "inv":
        x, info = torch.linalg.inv_ex(a)
    elif job == "solve":
        factors, pivots, info = torch.linalg.lu_factor_ex(a)
        x = torch.linalg.lu_solve(factors, pivots, *b)
    else:
        x, info = torch.linalg.cholesky_ex(a)
        # Some libraries stop at a NaN, which is no proof that a matrix is indefinite.
        has_nan = a.tril().isnan().any((-2, -1))
        x, info = x.masked_fill(has_nan[..., None, None], torch.nan), info * ~has_nan
        if b:
            half = torch.linalg.solve_triangular(x, *b, upper=False)
            x = torch.linalg.solve_triangular(x.mH, half, upper=True)
    return [x], (info > 0).expand(x.shape[:-2])


def run(job: Job, inputs: Sequence[Tensor], check: bool) -> tuple[list[Tensor], int | None]:
    if job in DETERMINANTS:
        # A product of the pivots could leave the range on its way.
        a = inputs[0]
        wide = a.to(torch.promote_types(a.dtype, widest_float(a.device)))
        sign, logarithm = torch.linalg.slogdet(wide)
        if job == "det":
            return [(sign * logarithm.exp()).to(a.dtype)], None
        return [sign.to(a.dtype), logarithm.to(a.dtype.to_real())], None
    results, failed = _attempt(job, *inputs)
    first = int(failed.flatten().byte().argmax()) if check and failed.any() else None
    masks = (failed.reshape(*failed.shape, *[1] * (x.ndim - failed.ndim)) for x in results)
    return [x.masked_fill(mask, torch.nan) for x, mask in zip(results, masks, strict=True)], first
