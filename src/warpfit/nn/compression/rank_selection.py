"""The ranks that a layer could have, the error of each, and how to share a budget of weights."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.nn.factored import Ranks, widened

_MAX_RANK_COMBINATIONS = 1 << 18  # for one folding
# A product more is slower, as is a rank that misaligns the rows. Each must gain 2 % to be chosen.
_SLOWER, _ALIGNMENT = 1.02, 8
Shape = tuple[int, ...]
Folding = tuple[Shape, Shape] | None  # a linear layer's in_shape and out_shape


class Candidate(NamedTuple):
    size: int  # of the weights
    cost: (
        float  # -log of the share of the squared norm that is kept, or what that does to a network
    )
    shapes: Folding
    ranks: Ranks  # () is the layer as it is


def _foldings(size: int) -> list[Shape]:
    """The shapes to try for one side of a linear layer: a vector, and the squarest matrix."""
    rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    return [(size,), (rows, size // rows)] if rows > 1 else [(size,)]


def _in_singular_basis(x: Tensor, axis: int) -> Tensor:
    """`x` in its left singular vectors along `axis`, largest first, for each group on axis 0."""
    rows = (moved := x.movedim(axis, 1)).flatten(2)
    if rows.shape[1] > rows.shape[2]:
        rows = torch.linalg.qr(rows, mode="r").R
    rows = torch.linalg.eigh(rows @ rows.mT).eigenvectors.flip(2).mT @ rows
    return rows.unflatten(2, moved.shape[2:]).movedim(1, axis)


def _falling(costs: np.ndarray) -> np.ndarray:
    """The indices of those that are less than all before them."""
    return np.flatnonzero(np.diff(np.minimum.accumulate(costs), prepend=np.inf) < 0)


@lru_cache(maxsize=12)  # a network's layers have few shapes
def _rank_grid(shape: Shape, useful: Shape, whole: int | None) -> tuple[np.ndarray, ...]:
    """By rising size: the ranks to try, their sizes, their penalties and their corners' cells."""
    groups, *modes, cells = shape
    most, ranks = round(_MAX_RANK_COMBINATIONS ** (1 / (len(modes) - (whole is not None)))), []
    for axis, size in enumerate(modes):
        tried = np.linspace(1, useful[axis], 0 if axis == whole else min(useful[axis], most))
        ranks.append(np.unique([*tried.round().astype(int), size]))
    grid = np.stack(np.meshgrid(*ranks, indexing="ij"), -1).reshape(-1, len(modes))
    cut = grid < modes
    sizes = groups * (cells * grid.prod(1) + (grid * modes * cut).sum(1))
    misaligned = cut & (grid % _ALIGNMENT > 0) & (grid > 4 * _ALIGNMENT)
    penalties = _SLOWER ** (cut.sum(1) - 1 + misaligned.sum(1))
    corners, order = (
        np.ravel_multi_index(tuple(grid.T - 1), useful, mode="clip"),
        sizes.argsort(kind="stable"),
    )
    return grid[order].astype(np.int32), sizes[order], penalties[order], corners[order]


def truncations(
    energy: Tensor, shape: Shape, shapes: Folding = None, whole: int | None = None
) -> list[Candidate]:
    """The best ranks of each size for a weight of `shape`, `(groups, *modes, kernel cells)`.

    `energy` has its squared coefficients in an ordered basis for each mode, so the sum over a
    leading corner is what those ranks keep. The mode `whole` is never cut.
    """
    groups, *modes, _ = shape
    grid, sizes, penalties, corners = _rank_grid(tuple(shape), tuple(energy.shape), whole)
    energy = widened(energy).double()
    for axis in range(energy.ndim):
        energy = energy.cumsum(axis)
    kept = energy.take(torch.from_numpy(corners).to(energy.device)).cpu().numpy()
    kept += np.finfo(np.float32).tiny
    costs = -np.log(kept / kept.max()) * penalties

    def candidate(i: int) -> Candidate:
        pairs = zip(grid[i].tolist(), modes, strict=True)
        ranks = tuple(groups * rank if rank < size else None for rank, size in pairs)
        return Candidate(int(sizes[i]), float(costs[i]), shapes, ranks)

    return [candidate(i) for i in _falling(costs)]


def _by_hosvd(x: Tensor, shapes: Folding) -> list[Candidate]:
    """The higher-order SVD gives the error at every rank at once. HOOI can only lower it."""
    shape, x = x.shape, (x / (x.abs().max() or 1)).float()
    for axis in range(1, x.ndim - 1):
        x = _in_singular_basis(x, axis)
    return truncations(x.square().sum((0, -1)), shape, shapes)


def linear_candidates(weight: Tensor, *, least_modes: int = 2) -> list[Candidate]:
    """Those that keep the weight's norm, in the foldings that have so many modes."""
    found = []
    for shapes in product(_foldings(weight.shape[1]), _foldings(len(weight))):
        if len(modes := shapes[0] + shapes[1]) >= least_modes:
            found += _by_hosvd(weight.T.reshape(1, *modes, 1), shapes)
    return found


def convolution_candidates(weight: Tensor, groups: int) -> list[Candidate]:
    return _by_hosvd(weight.flatten(2).unflatten(0, (groups, -1)), None)


def worthwhile(found: list[Candidate], size: int) -> list[Candidate]:
    """By rising size and falling cost, up to the layer as it is, whose weight has `size`."""
    found = sorted((each for each in found if each.size < size), key=lambda each: each[:2])
    best = [found[i] for i in _falling(_sizes_and_costs(found)[1])]
    return [*best, Candidate(size, 0, None, ())]


def _sizes_and_costs(candidates: list[Candidate]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([c.size for c in candidates]), np.array([c.cost for c in candidates])


def allocate_budget(budget: int, layers: Sequence[list[Candidate]]) -> list[Candidate]:
    """A candidate for each layer, at a low total cost. The smallest ones must fit in the budget."""
    tables = [_sizes_and_costs(candidates) for candidates in layers]

    def minimisers(log_multiplier: float) -> list[int]:
        return [int((costs + math.exp(log_multiplier) * sizes).argmin()) for sizes, costs in tables]

    def left(indices: list[int]) -> int:
        return budget - sum(sizes[i] for (sizes, _), i in zip(tables, indices, strict=True))

    # Bisect for the least Lagrange multiplier on the size that keeps the layers within budget.
    low, high = -60.0, 10.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if left(minimisers(middle)) >= 0 else (middle, high)
    # Then give what is left to the layer that gains most from it, while any can grow.
    indices = minimisers(high)
    while True:
        spare, gains = left(indices), []
        for layer, ((sizes, costs), now) in enumerate(zip(tables, indices, strict=True)):
            if (reach := int(sizes.searchsorted(sizes[now] + spare, "right")) - 1) > now:
                gains.append((costs[now] - costs[reach], layer, reach))
        if not gains:
            return [candidates[i] for candidates, i in zip(layers, indices, strict=True)]
        _, layer, indices[layer] = max(gains)
