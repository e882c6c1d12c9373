"""A complete dense tensor, held on one device."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from warpfit.data.operands.protocols import Held
from warpfit.ops import mttkrp
from warpfit.ops.beta_divergence import folded
from warpfit.ops.dispatch import can_capture
from warpfit.ops.divergence import Divergence
from warpfit.ops.gram import gram
from warpfit.ops.multilinear import Matrices, without
from warpfit.ops.observed import Observed
from warpfit.ops.residual import residual, tucker_residual
from warpfit.ops.tensor_stats import tensor_stats
from warpfit.ops.tiling import around
from warpfit.ops.ttm import spec_of_ttm, ttm
from warpfit.runtime.memory import Budget
from warpfit.runtime.precision import Precision, rounding_noise


def _worth_contracting(ratios: dict[int, float]) -> list[int]:
    """Of the axes, with how much each shrinks a tensor, those that leave it small enough."""
    limit = max(2 * min(ratios.values()), 1 / 8)
    return [axis for axis, ratio in ratios.items() if ratio <= limit]


class DenseOperand(Held):
    """The axes of the contiguous `x` are the given `modes`, so a transposed array needs no copy.

    `peak` bounds the values, if that is known.
    """

    def __init__(
        self, x: Tensor, modes: list[int], precision: Precision, peak: float | None = None
    ) -> None:
        self._x, self.modes, self.precision, self._peak = x, modes, precision, peak
        self.shape = tuple(x.shape[axis] for axis in self._axes(range(x.ndim)))
        self.dtype, self.device = x.dtype, x.device
        self.budget = Budget(x.device)
        self._observed: Observed | None = None
        self.capturable = can_capture(x.device)
        self.noise = rounding_noise(precision if spec_of_ttm(x) else "highest", x.dtype)

    @cached_property
    def squared_norm(self) -> float:
        return tensor_stats(self._x, self._observed.mask if self._observed else None).squared_norm

    def in_float32(self) -> "DenseOperand":
        return DenseOperand(self._x.float(), self.modes, "highest", self._peak)

    def _axes(self, modes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.modes.index, modes))

    def _mttkrps(
        self,
        factors: Sequence[Tensor],
        schedule: Sequence[int],
        peak: float | None,
        observed: Observed | None,
    ) -> Iterator[Tensor]:
        columns, axes = [factors[mode].flatten(0, 1) for mode in self.modes], self._axes(schedule)
        for product in mttkrp.mttkrps(self._x, columns, axes, self.precision, peak, observed):
            yield product.contiguous().view(*factors[0].shape[:2], -1)

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._mttkrps(factors, schedule, self._peak, self._observed)

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        elements = mttkrp.config.workspace(self._x.shape, columns, self._axes(schedule))
        return elements * self.dtype.itemsize

    def _along(self, x: Tensor, axis: int, matrix: Tensor) -> Tensor:
        # A partial result has no known bound, and no missing cells.
        peak, observed = (self._peak, self._observed) if x is self._x else (None, None)
        view = x.view(around(x.shape, axis, axis + 1))
        product = ttm(view, matrix, self.precision, peak=peak, observed=observed)
        return product.view(*x.shape[:axis], len(matrix), *x.shape[axis + 1 :])

    def _descend(
        self, branch: list[tuple[int, Tensor]], matrices: Matrices, due: list[int]
    ) -> Tensor:
        """Extend a stack of (axis contracted, partial result), taking first what is due last."""
        stored = {a: m for a, mode in enumerate(self.modes) if (m := matrices[mode]) is not None}
        for axis, _ in branch[1:]:
            del stored[axis]
        while stored:
            ratios = {axis: m.shape[0] / m.shape[1] for axis, m in stored.items()}
            choices = _worth_contracting(ratios)
            axis = max(choices, key=lambda a: (due.index(a) if a in due else len(due), -ratios[a]))
            branch.append((axis, self._along(branch[-1][1], axis, stored.pop(axis))))
        return branch[-1][1].permute(self._axes(range(self._x.ndim)))

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        return self._descend([(-1, self._x)], matrices, [])

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        branch, axes = [(-1, self._x)], [*self._axes(schedule)]
        for turn, mode in enumerate(schedule):
            # What was contracted with this mode's matrix is about to go stale.
            while any(axis == axes[turn] for axis, _ in branch):
                branch.pop()
            yield self._descend(
                branch, without(matrices, mode), axes[turn : turn + len(self.shape)]
            )

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        ratios = {m: rank / self.shape[m] for m, rank in enumerate(ranks) if rank is not None}
        # The mode that shrinks the data most is left out of one chain.
        rest = {m: ratio for m, ratio in ratios.items() if m != min(ratios, key=ratios.__getitem__)}
        largest = max((r[m] for r in (ratios, rest) if r for m in _worth_contracting(r)), default=0)
        return int(self._x.nbytes * largest * (1 + 2 * largest))

    def _gram(self, view: Tensor, basis: Tensor | None) -> Tensor:
        projected = view if basis is None else ttm(view, basis, self.precision, peak=self._peak)
        return gram(view, projected, self.precision).T.double()

    def _around(self, stored: Tensor, mode: int) -> Tensor:
        axis = self.modes.index(mode)
        return stored.contiguous().view(around(stored.shape, axis, axis + 1))

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        return self._gram(self._around(self._x, mode), basis)

    def cross(self, mode: int, other: Tensor) -> Tensor:
        view, theirs = (self._around(t, mode) for t in (self._x, other.permute(self.modes)))
        if self._observed is None:
            return gram(view, theirs, self.precision).T.double()
        terms = (
            gram(cells, theirs[before, :, after].contiguous(), self.precision).T.double()
            for before, after, cells in self._observed.slabs(view)
        )
        return sum(terms, next(terms))

    def gram_workspace(self, mode: int, rows: int) -> int:
        return self._x.nbytes // self.shape[mode] * rows

    def truncated(self, mode: int, basis: Tensor) -> "DenseOperand":
        smaller = self._along(self._x, self.modes.index(mode), basis)
        return DenseOperand(smaller, self.modes, self.precision)

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        stored = [factors[mode] for mode in self.modes]
        return float(residual(self._x, weights, stored, self._observed))

    def tucker_residual(self, core: Tensor, factors: Matrices) -> float:
        stored = [factors[mode] for mode in self.modes]
        return float(tucker_residual(self._x, core.permute(self.modes), stored, self._observed))

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        stored, axis = [factors[m] for m in self.modes], self.modes.index(mode)
        if scales.ndim == 1:
            rows = [factor for factor in stored if factor is not None]
            return residual(self._x, scales, rows, self._observed, axis)
        core = scales.permute(self.modes)
        return tucker_residual(self._x, core, stored, self._observed, axis=axis)

    @property
    def copy_bytes(self) -> int:
        """An upper estimate of what `taken` allocates for all slices."""
        return self._x.nbytes + self._x.numel()

    def taken(self, mode: int, slices: Tensor, size: int) -> "DenseOperand":
        """A copy of some slices, and after them slices of zeros up to `size`."""
        cells = self._padded(self._x, mode, slices, size)
        cells.narrow(self.modes.index(mode), len(slices), size - len(slices)).mul_(0)
        return DenseOperand(cells, self.modes, self.precision, self._peak)

    def _padded(self, stored: Tensor, mode: int, slices: Tensor, size: int) -> Tensor:
        """The padding repeats the first slices, so its missing cells add no new pattern."""
        places = slices[torch.arange(size, device=slices.device) % len(slices)]
        return stored.index_select(self.modes.index(mode), places)

    @property
    def _for_quotients(self) -> tuple[Tensor, Observed | None]:
        return self._x, self._observed

    def gradient_parts(
        self, factors: Sequence[Tensor], mode: int, loss: Divergence
    ) -> tuple[Tensor, Tensor]:
        (x, observed), stored = self._for_quotients, [factors[m] for m in self.modes]
        axis = self.modes.index(mode)
        return folded.gradient_parts(x, stored, axis, loss, self.precision, observed)

    def divergence(self, factors: Sequence[Tensor], loss: Divergence) -> Tensor:
        x, observed = self._for_quotients
        return folded.divergence(x, [factors[mode] for mode in self.modes], loss, observed)

    def divergence_workspace(self, columns: int) -> int:
        return folded.workspace(self._x.shape, columns) * self.dtype.itemsize

    def slice_divergences(self, factors: Sequence[Tensor], mode: int, loss: Divergence) -> Tensor:
        stored, axis = [factors[m] for m in self.modes], self.modes.index(mode)
        return folded.slice_divergences(self._x, stored, axis, loss, self._observed)
