"""The sizes that a layer could have, what each would lose, and the best way to share a budget."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.nn.factored import Ranks

_TABLE_CELLS = 1 << 18  # combinations of ranks that are weighed for one folding
Shape = tuple[int, ...]


class Choice(NamedTuple):
    size: int  # of the weights
    cost: float  # -log of the share of their squared norm that is kept
    shapes: tuple[Shape, ...]  # a linear layer's in_shape and out_shape
    ranks: Ranks  # () is the layer as it is


def _foldings(size: int) -> list[Shape]:
    """Whole, and as the squarest matrix."""
    rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    return [(size,), (rows, size // rows)] if rows > 1 else [(size,)]


def _rotated(x: Tensor, axis: int) -> Tensor:
    """Into the singular vectors along `axis`, strongest first, for each group along axis 0."""
    rows = (moved := x.movedim(axis, 1)).flatten(2)
    if rows.shape[1] > rows.shape[2]:
        rows = torch.linalg.qr(rows, mode="r").R
    rows = torch.linalg.eigh(rows @ rows.mT).eigenvectors.flip(2).mT @ rows
    return rows.unflatten(2, moved.shape[2:]).movedim(1, axis)


def _undominated(sizes: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """By rising size, the places of those that cost less than all smaller ones."""
    order = np.lexsort((costs, sizes))
    return order[np.diff(np.minimum.accumulate(costs[order]), prepend=np.inf) < 0]


def _truncations(x: Tensor, shapes: tuple[Shape, ...]) -> list[Choice]:
    """For `x (groups, *modes, cells that stay)`.

    The higher-order SVD gives the error at every rank at once. Sweeps can only lower it.
    """
    groups, *modes, cells = x.shape
    for axis in range(1, x.ndim - 1):
        x = _rotated(x, axis)
    kept, ranks = x.square().sum((0, -1)).to("cpu", torch.float64).numpy(), []
    for axis, size in enumerate(modes):
        useful = kept.shape[axis]
        tried = np.linspace(1, useful, min(useful, round(_TABLE_CELLS ** (1 / len(modes)))))
        ranks.append(np.unique([*tried.round().astype(int), size]))
        kept = kept.cumsum(axis).take(ranks[-1].clip(max=useful) - 1, axis)
    grid = np.stack(np.meshgrid(*ranks, indexing="ij"), -1).reshape(-1, len(modes))
    sizes = groups * (cells * grid.prod(1) + (grid * modes * (grid < modes)).sum(1))
    tiny = np.finfo(np.float32).tiny
    costs = -np.log((kept.ravel() + tiny) / (kept.max() + tiny))

    def choice(i: int) -> Choice:
        pairs = zip(grid[i].tolist(), modes, strict=True)
        ranks = tuple(groups * rank if rank < size else None for rank, size in pairs)
        return Choice(int(sizes[i]), float(costs[i]), shapes, ranks)

    return [choice(i) for i in _undominated(sizes, costs)]


def choices_for(weight: Tensor, groups: int) -> list[Choice]:
    """By rising size, up to the layer as it is."""
    x = (weight / (weight.abs().max() or 1)).float()
    if x.ndim == 2:
        foldings = product(_foldings(x.shape[1]), _foldings(len(x)))
        found = [c for s in foldings for c in _truncations(x.T.reshape(1, *s[0], *s[1], 1), s)]
    else:
        found = _truncations(x.flatten(2).unflatten(0, (groups, -1)), ())
    found = [choice for choice in found if choice.size < x.numel()]
    return [*(found[i] for i in _undominated(*_columns(found))), Choice(x.numel(), 0, (), ())]


def _columns(choices: list[Choice]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([c.size for c in choices]), np.array([c.cost for c in choices])


def share_out(budget: int, layers: Sequence[list[Choice]]) -> list[Choice]:
    """A choice for each layer, at a low total cost. The smallest ones must fit in the budget."""
    tables = [_columns(choices) for choices in layers]

    def at_price(log_price: float) -> list[int]:
        return [int((costs + math.exp(log_price) * sizes).argmin()) for sizes, costs in tables]

    def left(places: list[int]) -> int:
        return budget - sum(sizes[i] for (sizes, _), i in zip(tables, places, strict=True))

    # Find the lowest price of a weight at which the layers keep to the budget.
    low, high = -60.0, 10.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if left(at_price(middle)) >= 0 else (middle, high)
    # Then give what is left to the layer that gains most from it, while any can grow.
    places = at_price(high)
    while True:
        spare, gains = left(places), []
        for layer, ((sizes, costs), now) in enumerate(zip(tables, places, strict=True)):
            if (reach := int(sizes.searchsorted(sizes[now] + spare, "right")) - 1) > now:
                gains.append((costs[now] - costs[reach], layer, reach))
        if not gains:
            return [choices[i] for choices, i in zip(layers, places, strict=True)]
        _, layer, places[layer] = max(gains)
