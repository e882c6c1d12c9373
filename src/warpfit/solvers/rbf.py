"""Networks of Gaussian units: their centres, widths and output weights."""

import math

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.frame import Frame
from warpfit.ops.clusters import squared_errors
from warpfit.ops.distances import nearest, pairwise, prepare
from warpfit.ops.distances.points import NOISE, Points
from warpfit.ops.sparse_rows import Rows, stacked
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.runtime.slabs import slabs
from warpfit.solvers.kernel_space import Kernel, KernelSpace
from warpfit.solvers.kmeans.lloyd import lloyd, tolerance_for
from warpfit.solvers.kmeans.start import in_batches

_NEIGHBOURS = 3
_TOL = 1e-4
_TIGHT = 0.02  # a squared distance to a centre, over the sample's squared norm
_CELLS_AT_ONCE = 1 << 26
_CENTRE_COPIES = 8
_PANEL = 512
_TYPICAL_WEIGHT = 10
_CANDIDATES_AT_ONCE = 256


def require_memory(centres: int, x: Rows) -> None:
    require(
        8 * centres * (4 * centres + _CENTRE_COPIES * x.shape[1]), x.device, "Use fewer centres"
    )


def find_centres(
    x: Rows,
    count: int,
    rng: np.random.RandomState,
    max_iter: int,
    precision: Precision,
    progress: bool | None,
) -> tuple[Tensor, int]:
    """The k-means centres, fewer if `x` has few distinct rows, and the iterations taken."""
    frame = Frame.around(x)
    points = frame.points(x, precision)
    start, squares = in_batches(points, count, rng)
    # Rounding to a few digits moves only near ties, unless clusters are tight beside their offset.
    few = count + len(x) // 1000
    if (
        points.high is not None
        and x.dtype == torch.float32
        and (squares < _TIGHT * points.norms).sum() < few
    ):
        points = prepare(points.values, precision := "fast")
    centres, n_iter = lloyd(
        *(points, None, count, lambda: start),
        max_iter=max_iter,
        tolerance=tolerance_for(points, x.shape[1], _TOL),
        progress=progress,
    )
    centres = centres[nearest(points, prepare(centres, precision)).unique()]
    centres = frame.leave(centres, x.dtype).to(x.device)
    return centres[_separated_rows(centres, 0.0)], n_iter


def _squared_distances(centres: Tensor) -> tuple[Tensor, Tensor, float]:
    """The squared distances and norms of centres, in float64, and the scale of their frame."""
    frame = Frame.around(centres.double())
    points = frame.points(centres, "highest")
    return pairwise(points, points), points.norms, frame.scale


def _separated_rows(rows: Tensor, distance: float) -> Tensor:
    """The indices of those rows, in order, that are over `distance` from all chosen before."""
    squares, norms, scale = _squared_distances(rows)
    # The rounding error of the rows themselves, or of their squared distances.
    noise = max((NOISE * torch.finfo(rows.dtype).eps) ** 2, NOISE * torch.finfo(norms.dtype).eps)
    close = (squares <= (noise * norms).clamp_(min=(distance * scale) ** 2)).triu_(1)
    free, crowded = np.ones(len(rows), bool), close.any(1).nonzero()[:, 0]
    for row, later in zip(crowded.tolist(), close[crowded].numpy(force=True), strict=True):
        if free[row]:
            free &= ~later
    return torch.from_numpy(np.flatnonzero(free)).to(rows.device)


def spacings(centres: Tensor) -> Tensor:
    """The RMS distance from each of two or more centres to its nearest three, in float64."""
    squares, _, scale = _squared_distances(centres)
    neighbours = min(_NEIGHBOURS, len(centres) - 1)
    nearby = squares.fill_diagonal_(math.inf).topk(neighbours, largest=False)
    # From differences, since a centre's neighbours may be very close beside the others.
    scaled = centres.double() * scale
    ranks = nearby.indices.T.int().contiguous()
    return (
        torch.stack([squared_errors(scaled, scaled, others) for others in ranks]).mean(0).sqrt_()
        / scale
    )


def spread_around(centre: Tensor, x: Rows) -> Tensor:
    """The RMS distance from one centre to the samples, in float64."""
    labels = centre.new_zeros(len(x), dtype=torch.int32)
    return squared_errors(x.to(torch.float64), centre.double(), labels).mean(0, keepdim=True).sqrt()


def add_distant_rows(centres: Tensor, x: Rows, distance: float, max_centres: int) -> Tensor:
    """Add each row of `x` in turn if it is over `distance` from every centre so far."""
    for block in x.split(_CANDIDATES_AT_ONCE):
        if len(centres) >= max_centres or len(block) == 0:
            break
        if len(centres):
            frame = Frame.around(stacked([centres, block]).to(torch.float64))
            new, old = (frame.points(part, "highest") for part in (block, centres))
            errors = squared_errors(new.values, old.values, nearest(new, old))
            block = block[(errors > (distance * frame.scale) ** 2).nonzero()[:, 0]]
        if len(block := block.to_dense()):
            centres = torch.cat([centres, block[_separated_rows(block, distance)]])[:max_centres]
    return centres


def gaussian_units(
    centres: Tensor,
    widths: np.ndarray,
    x: Rows,
    precision: Precision,
    weight: float = _TYPICAL_WEIGHT,
) -> KernelSpace:
    """For rows of the kind of `x`."""
    kernel = Kernel("rbf", 0.5 / widths**2)
    return KernelSpace(centres, kernel, precision, weight, x)


def ridge(
    units: KernelSpace, x: Points, targets: Tensor, alpha: float, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Weights `(centres, outputs)` and an unpenalised bias, in float64. `counts` weigh the rows."""
    count, total = len(units.centres), counts.sum()
    target_mean, roots = counts @ targets / total, counts.sqrt()[:, None]
    right_sides = roots * torch.cat([targets - target_mean, torch.ones_like(roots) / total], 1)
    normal, sums = targets.new_zeros(count, count), targets.new_zeros(count, right_sides.shape[1])
    for (rows,) in slabs([len(x)], max(_CELLS_AT_ONCE // count, 1)):
        values = pairwise(x[rows], units.centres, units.function) * roots[rows]
        sums.addmm_(values.T, right_sides[rows])
        for (panel,) in slabs([count], _PANEL):  # only the lower triangle is needed
            normal[panel.start :, panel].addmm_(values[:, panel.start :].T, values[:, panel])
    means = sums[:, -1]
    normal.addr_(means, -total * means).diagonal().add_(alpha)
    factor, failed = torch.linalg.cholesky_ex(normal)
    if failed:
        raise ValueError(f"the units overlap too much for alpha={alpha}. Raise alpha")
    weights = torch.cholesky_solve(sums[:, :-1], factor)
    return weights, target_mean - means @ weights
