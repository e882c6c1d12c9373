"""The cells that a fold keeps, and sums over them in closed form. See `Blocks`."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


class Pattern(NamedTuple):
    """Each slice has one of `count` classes. A cell is held out if the sum of its slices' classes,
    modulo that count, is in the `fold`-th run of `width`.
    """

    classes: list[Tensor]  # for each mode, uint8
    count: int  # type: ignore[assignment]
    width: int
    fold: int

    def narrowed(self, mode: int, first: int, size: int) -> "Pattern":
        classes = [c[first : first + size] if m == mode else c for m, c in enumerate(self.classes)]
        return self._replace(classes=classes)

    def _keeps(self, classes: Sequence[Tensor]) -> Tensor:
        diagonal = reduce(lambda total, part: (total + part).remainder_(self.count), classes)
        return diagonal.floor_divide_(self.width).ne_(self.fold).view(torch.bool)

    def mask(self, modes: Sequence[int]) -> Tensor:
        """Contiguous, with those modes as its axes."""
        shapes = ([-1 if other == mode else 1 for other in modes] for mode in modes)
        return self._keeps([self.classes[m].view(s) for m, s in zip(modes, shapes, strict=True)])

    def at(self, indices: Tensor) -> Tensor:
        return self._keeps([own[i] for own, i in zip(self.classes, indices, strict=True)])

    def _members(self, mode: int) -> Tensor:
        """`(classes, size)`, in float64."""
        own = self.classes[mode]
        return (own == torch.arange(self.count, device=own.device)[:, None]).double()

    def _by_class(self, mode: int, terms: Callable[[int], Tensor]) -> Tensor:
        """For each class of a mode, the sum over its kept cells of the product of the other modes'
        `terms`. Classes are the last axis of both.
        """
        others = [terms(other) for other in range(len(self.classes)) if other != mode]
        steps = torch.arange(self.count, device=others[0].device)
        by_diagonal = others.pop()
        for own in others:
            parts = (own[..., c, None] * by_diagonal.roll(c, -1) for c in range(self.count))
            by_diagonal = reduce(Tensor.add_, parts)
        is_kept = (steps[:, None] + steps) % self.count // self.width != self.fold
        return by_diagonal @ is_kept.double()

    def mttkrp(self, factors: Sequence[Tensor], mode: int) -> Tensor:
        """That of the mask, for float64 factors."""
        return self._by_class(mode, lambda m: factors[m] @ self._members(m).T) @ self._members(mode)

    def slice_norms(self, weights: Tensor, factors: Sequence[Tensor], mode: int) -> Tensor:
        """The squares of the kept cells of float64 CP models, summed for each slice."""

        def grams(other: int) -> Tensor:
            rows = factors[other]
            return torch.stack([(rows * own) @ rows.mT for own in self._members(other)], -1)

        normals, rows = self._by_class(mode, grams), factors[mode] * weights[..., None]
        pairs = zip(normals.unbind(-1), self._members(mode), strict=True)
        return reduce(Tensor.add_, ((normal @ rows * rows).sum(-2) * own for normal, own in pairs))
