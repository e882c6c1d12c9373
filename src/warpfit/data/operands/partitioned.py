"""An operand that is cut along one mode into parts, each an operand itself."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.incomplete import Incomplete
from warpfit.data.operands.protocols import FullOperand, Held, TtmOperand
from warpfit.ops.divergence import Divergence
from warpfit.ops.multilinear import Matrices
from warpfit.runtime.precision import Precision


class Part:
    """An operand, and how to take its share of what runs along the cut."""

    def __init__(self, operand: Held, cut: int, take: Callable[[Tensor, int], Tensor]) -> None:
        self.operand, self._cut, self._take = operand, cut, take

    def factors(self, factors: Sequence[Tensor]) -> list[Tensor]:
        return [self._take(f, -1) if m == self._cut else f for m, f in enumerate(factors)]

    def matrices(self, matrices: Matrices) -> list[Tensor | None]:
        return [
            self._take(f, -1) if m == self._cut and f is not None else f
            for m, f in enumerate(matrices)
        ]

    def cells(self, cells: Tensor) -> Tensor:
        return self._take(cells, self._cut)

    def model(self, core: Tensor, factors: Matrices) -> tuple[Tensor, Matrices]:
        return self.cells(core) if factors[self._cut] is None else core, self.matrices(factors)

    @property
    def missing(self) -> Incomplete:
        assert isinstance(self.operand, Incomplete)
        return self.operand


class PartitionedOperand(Incomplete, Held):
    """`modes` are those of the parts' axes in memory."""

    capturable = False

    def __init__(self, cut: int, modes: list[int], precision: Precision, incomplete: bool) -> None:
        self.cut, self.modes, self.precision, self._incomplete = cut, modes, precision, incomplete

    def _over_parts(self, work: Callable[[Part], Tensor], axis: int | None = None) -> Tensor:
        """The parts' results joined along `axis`, or their sum."""
        raise NotImplementedError

    def _for_mode(self, work: Callable[[Part], Tensor], mode: int) -> Tensor:
        """For results whose last axis is `mode`."""
        return self._over_parts(work, -1 if mode == self.cut else None)

    def _numbers(self, work: Callable[[Part], list[float]]) -> list[float]:
        return self._over_parts(
            lambda part: torch.tensor(work(part), dtype=torch.float64, device="cpu")
        ).tolist()

    @property
    def missing(self) -> Incomplete | None:
        return self if self._incomplete else None

    @cached_property
    def squared_norm(self) -> float:
        return self._numbers(lambda part: [part.operand.squared_norm])[0]

    def _stored_chain(self, matrices: Matrices) -> Tensor:
        return self._over_parts(
            lambda part: part.operand.ttm_chain(part.matrices(matrices)).permute(self.modes),
            self.modes.index(self.cut) if matrices[self.cut] is None else None,
        )

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        return self._stored_chain(matrices).permute([*map(self.modes.index, range(len(matrices)))])

    def _only(self, mode: int, matrix: Tensor) -> Matrices:
        return [matrix if m == mode else None for m in range(len(self.shape))]

    def _bytes_along(self, mode: int, rows: int) -> int:
        """For a product with that many rows, and what is then made of it.

        Along the cut, each part's term is as large as the sum.
        """
        product = math.prod(self.shape) // self.shape[mode] * rows * self.dtype.itemsize
        return product * (3 if mode == self.cut else 2)

    def _along(self, mode: int, matrix: Tensor) -> DenseOperand:
        cells = self._stored_chain(self._only(mode, matrix)).contiguous()
        return DenseOperand(cells, self.modes, self.precision)

    def truncated(self, mode: int, basis: Tensor) -> TtmOperand:
        fits = self.budget.make_room(self._bytes_along(mode, len(basis)))
        return self._along(mode, basis) if fits else self

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        if mode != self.cut:
            return self._over_parts(lambda part: part.operand.gram(mode, basis))
        # Slices of different parts never meet, so this takes two passes: (basis X) Xᵀ.
        if basis is None:
            basis = torch.eye(self.shape[mode], dtype=self.dtype, device=self.device)
        count = self.budget.most_at_once(len(basis), partial(self._bytes_along, mode))
        return torch.cat(
            [
                self.cross(mode, self.ttm_chain(self._only(mode, rows)))
                for rows in basis.split(count)
            ]
        )

    def cross(self, mode: int, other: Tensor) -> Tensor:
        def work(part: Part) -> Tensor:
            return part.operand.cross(mode, other if mode == self.cut else part.cells(other))

        return self._for_mode(work, mode)

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        return self.squared_residuals([(weights, factors)])[0]

    def squared_residuals(self, models: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[float]:
        return self._numbers(
            lambda part: part.operand.squared_residuals([(w, part.factors(f)) for w, f in models])
        )

    def tucker_residual(self, core: Tensor, factors: Matrices) -> float:
        return self._numbers(lambda p: [p.operand.tucker_residual(*p.model(core, factors))])[0]

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        return self._for_mode(lambda p: p.operand.slice_sums(*p.model(scales, factors), mode), mode)

    def gradient_parts(
        self, factors: Sequence[Tensor], mode: int, loss: Divergence
    ) -> tuple[Tensor, Tensor]:
        def work(part: Part) -> Tensor:
            sums = (
                terms.sum(0)
                for terms in part.operand.gradient_parts(part.factors(factors), mode, loss)
            )
            return torch.stack(torch.broadcast_tensors(*sums))

        both = self._for_mode(work, mode)
        return both[:1], both[1:]

    def divergence(self, factors: Sequence[Tensor], loss: Divergence) -> Tensor:
        return self._over_parts(lambda part: part.operand.divergence(part.factors(factors), loss))

    def slice_divergences(self, factors: Sequence[Tensor], mode: int, loss: Divergence) -> Tensor:
        return self._for_mode(
            lambda part: part.operand.slice_divergences(part.factors(factors), mode, loss), mode
        )

    def slice_squares(self, mode: int) -> Tensor:
        return self._for_mode(lambda part: part.missing.slice_squares(mode), mode)

    def residual_chain(self, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
        return self._over_parts(lambda p: p.missing.residual_chain(weights, p.factors(factors)))


class SlabbedOperand(PartitionedOperand):
    """Its parts are on the device in turn. `_samples` stand for the largest, in estimates."""

    _samples: Sequence[FullOperand]
    slab_sizes: list[int]  # along the cut
    pass_bytes: int  # that one pass copies

    def parts(self) -> Iterator[tuple[int, Part]]:
        """Each with its first slice."""
        raise NotImplementedError

    def _part_at(self, operand: Held, first: int) -> Part:
        size = operand.shape[self.cut]
        return Part(
            operand, self.cut, lambda values, axis: values.narrow(axis, first, size).contiguous()
        )

    def _over_parts(self, work: Callable[[Part], Tensor], axis: int | None = None) -> Tensor:
        out = None
        for first, part in self.parts():
            result = work(part)
            if axis is None:
                out = result if out is None else out.add_(result)
            else:
                if out is None:
                    shape = [*result.shape]
                    shape[axis] = self.shape[self.cut]
                    out = result.new_empty(shape)
                out.narrow(axis, first, result.shape[axis]).copy_(result)
            del result, part  # before the next are made
        assert out is not None
        return out

    def _mttkrp(self, factors: Sequence[Tensor], mode: int, *, ones: bool) -> Tensor:
        """In a pass of its own. With `ones`, it is that of the mask."""

        def work(part: Part) -> Tensor:
            serve = part.missing.mask_mttkrps if ones else part.operand.mttkrps
            return next(serve(part.factors(factors), [mode]))

        return self._for_mode(work, mode)

    def slab_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        """For the MTTKRPs of one slab."""
        return max(
            part.mttkrp_workspace(columns, [mode]) for part in self._samples for mode in {*schedule}
        )

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        return (
            self.slab_workspace(columns, schedule)
            + 2 * columns * max(self.shape) * self.dtype.itemsize
        )

    def divergence_workspace(self, columns: int) -> int:
        own = max(part.divergence_workspace(columns) for part in self._samples)
        return own + 6 * columns * max(self.shape) * self.dtype.itemsize

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        return max(part.chain_workspace(ranks) for part in self._samples)

    def gram_workspace(self, mode: int, rows: int) -> int:
        if mode == self.cut:
            return self._bytes_along(mode, 1)
        return max(part.gram_workspace(mode, rows) for part in self._samples)
