"""A stand-in for a large tensor: its projection on a few directions of each mode."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs.shards import Shards
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.held_out import SparseFold
from warpfit.data.operands.pattern import Pattern
from warpfit.data.operands.protocols import Missing, MttkrpOperand, Operand
from warpfit.ops.multilinear import Matrices, converted, transposes
from warpfit.ops.reconstruct import reconstruct
from warpfit.ops.ttm import ttm


def _times(rows: Tensor, matrix: Tensor | None) -> Tensor:
    """`rows @ matrix.T`, in full even if PyTorch has been told to multiply as TF32."""
    if matrix is None:
        return rows
    fibres = rows.reshape(-1, rows.shape[-1], 1)
    return ttm(fibres, matrix, "highest").view(*rows.shape[:-1], -1)


class SketchOperand(MttkrpOperand):
    """A Tucker model of `data`, with a `core` and orthonormal float64 `bases (width, size)`.

    It has the data's shape and norm, so a solver cannot tell them apart, but its products cost only
    the core's. `outside` is the squared norm that it leaves out. That is added to a residual, which
    is then the true one for any model within the bases.

    For a fold, it is of the data with zeros in the cells that the `pattern` holds out. Every
    process of a group has all of it.
    """

    def __init__(
        self,
        data: Operand,
        core: Tensor,
        bases: Matrices,
        outside: float,
        pattern: Pattern | None = None,
    ) -> None:
        self.shape, self.dtype, self.device = data.shape, data.dtype, data.device
        self.exponent, self.extremes = data.exponent, data.extremes
        self._squared_norm, self._outside = data.squared_norm, outside
        self._fold = pattern and SparseFold.empty_like(data, pattern)
        cells, modes = core.to(data.dtype).contiguous(), [*range(core.ndim)]
        self.core = DenseOperand(cells, modes, "highest", float(cells.abs().max()))
        self._cells = cells
        self._wide_bases, self._bases = bases, converted(bases, data.dtype)
        self._host_bases, self.data_shape = converted(bases, "cpu"), data.shape
        self.noise, self.capturable = self.core.noise, self.core.capturable
        self.shards, self.budget = Shards.whole_in(data.shards.group), data.budget

    @staticmethod
    def bytes_for(data: Operand, widths: Sequence[int | None]) -> int:
        pairs = [*zip(widths, data.shape, strict=True)]
        core = math.prod(width or size for width, size in pairs) * data.dtype.itemsize
        return core + 16 * sum(width * size for width, size in pairs if width)

    @property
    def squared_norm(self) -> float:
        return self._squared_norm

    @property
    def missing(self) -> Missing | None:
        return self._fold

    @cached_property
    def host_core(self) -> DenseOperand:
        """The host is quicker at a few steps of algebra this small."""
        return DenseOperand(self._cells.cpu(), self.core.modes, "highest")

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        within, back = [*map(_times, factors, self._bases)], transposes(self._bases)
        products = self.core.mttkrps(within, schedule)
        for turn, (mode, product) in enumerate(zip(schedule, products, strict=True), 1):
            yield _times(product, back[mode])
            if turn < len(schedule) and within[mode] is not factors[mode]:
                within[mode].copy_(_times(factors[mode], self._bases[mode]))

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        rows = columns * (sum(self.core.shape) + 2 * max(self.shape)) * self.dtype.itemsize
        return self.core.mttkrp_workspace(columns, schedule) + rows

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        return self.squared_residuals([(weights, factors)])[0]

    def squared_residuals(self, models: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[float]:
        """The models have one rank."""
        weights = torch.stack([model[0] for model in models]).double()
        factors = [torch.stack(rows).double() for rows in zip(*(m[1] for m in models), strict=True)]
        # The products of Gram matrices, for the part within the bases and for all the rest. Taken
        # apart so, a small rest does not cancel.
        inner = weights[:, None] * weights[..., None]
        rest, within = torch.zeros_like(inner), []
        for rows, basis in zip(factors, self._wide_bases, strict=True):
            within.append(own := rows if basis is None else rows @ basis.T)
            beyond = rows - (own if basis is None else own @ basis)
            own_gram, beyond_gram = own @ own.mT, beyond @ beyond.mT
            inner, rest = inner * own_gram, rest * (own_gram + beyond_gram) + inner * beyond_gram
        added = rest.sum((1, 2))
        if self._fold:  # its zeros are part of the sketch, but the model counts for nothing there
            added = self._fold.pattern.slice_norms(weights, factors, 0).sum(1) - inner.sum((1, 2))
        on_core = [(w, [rows[m] for rows in within]) for m, w in enumerate(weights)]
        found = zip(self.core.squared_residuals(on_core), added.tolist(), strict=True)
        return [max(self._outside + residual + more, 0) for residual, more in found]

    def record(self) -> dict[str, Any]:
        """The arguments that make it again."""
        return {"core": self._cells, "bases": self._wide_bases, "outside": self._outside}

    def within(self, modes: Container[int]) -> "SketchOperand":
        """The same for factors that are given, along these modes, in their bases."""
        inner = copy(self)
        inner._bases, inner._wide_bases, inner._host_bases = (
            [None if mode in modes else basis for mode, basis in enumerate(bases)]
            for bases in (self._bases, self._wide_bases, self._host_bases)
        )
        sizes = enumerate(zip(self.core.shape, self.shape, strict=True))
        inner.shape = tuple(width if mode in modes else size for mode, (width, size) in sizes)
        return inner

    def projected(self, factors: Sequence[Tensor], modes: Container[int]) -> list[Tensor]:
        """Rows along the data's modes, with some of them now along the core's."""
        return self._turned(factors, modes, lambda basis: basis.T)

    def expanded(self, factors: Sequence[Tensor], modes: Container[int]) -> list[Tensor]:
        """The reverse."""
        return self._turned(factors, modes, lambda basis: basis)

    def _turned(
        self, factors: Sequence[Tensor], modes: Container[int], turn: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        bases = self._host_bases if factors[0].is_cpu else self._wide_bases
        return [
            rows
            if basis is None or m not in modes
            else (rows.double() @ turn(basis)).to(rows.dtype)
            for m, (rows, basis) in enumerate(zip(factors, bases, strict=True))
        ]

    def residual_core(self, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """The core less a model's part within the bases. All is float64, and on the host."""
        first, *others = self.projected(factors, range(len(factors)))
        return self.host_core.ttm_chain([None] * len(factors)) - reconstruct(
            [first * weights[:, None], *others]
        )
