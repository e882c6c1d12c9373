"""Sparse data that is centred, and stays sparse."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpfit.data.operands.incomplete import Incomplete
from warpfit.data.operands.protocols import Held, TtmOperand
from warpfit.data.operands.sparse import SparseOperand
from warpfit.ops.divergence import Divergence
from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.multilinear import Matrices, converted, mode_products, without


class CentredOperand(Incomplete, Held):
    """The observed cells of `inner`, less the outer product of the float64 vectors `offset`.

    A model of it, with the offset as one more component, is a model of `inner`.
    """

    def __init__(self, inner: Held, offset: list[Tensor]) -> None:
        self.inner, self.offset, self.precision = inner, offset, inner.precision
        self.shape, self.dtype, self.device = inner.shape, inner.dtype, inner.device
        self.nnz, self.noise, self.slowdown = inner.nnz, inner.noise, inner.slowdown
        self.capturable, self.budget = inner.capturable, inner.budget
        lengths = [vector.norm() for vector in offset]
        self._weight = reduce(Tensor.mul, lengths)[None]
        self._rows = [(v / n).nan_to_num_(0)[None] for v, n in zip(offset, lengths, strict=True)]

    @cached_property
    def squared_norm(self) -> float:
        return self.inner.squared_residual(self._weight, self._rows)

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        rows = [row.to(self.dtype) for row in self._rows]
        for mode, product in zip(schedule, self.inner.mttkrps(factors, schedule), strict=True):
            pairs = enumerate(zip(factors, rows, strict=True))
            terms = [factor if m == mode else factor * row for m, (factor, row) in pairs]
            if self.inner.missing:
                sums = next(self.mask_mttkrps(terms, [mode]))
            else:
                others = (own.sum(2, keepdim=True) for m, own in enumerate(terms) if m != mode)
                sums = reduce(Tensor.mul, others)
            yield product.addcmul((sums * self._weight).to(self.dtype), rows[mode], value=-1)

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        return self.inner.mttkrp_workspace(columns, schedule) + 24 * columns * sum(self.shape)

    def _with_offset(self, scales: Tensor, factors: Matrices) -> tuple[Tensor, list[Tensor | None]]:
        """Of a CP model's weights, or a Tucker model's core."""
        pairs = [*zip(converted(factors, torch.float64), self._rows, strict=True)]
        more = [None if factor is None else torch.cat([factor, row]) for factor, row in pairs]
        if scales.ndim == 1:
            return torch.cat([scales.double(), self._weight]), more
        core = pad(scales.double(), [n for f, _ in reversed(pairs) for n in (0, f is not None)])
        corner = [slice(None) if factor is None else -1 for factor, _ in pairs]
        along = khatri_rao([self._weight[None], *(row for factor, row in pairs if factor is None)])
        core[*corner] += along.view(core[*corner].shape)
        return core, more

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        return self.squared_residuals([(weights, factors)])[0]

    def squared_residuals(self, models: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[float]:
        wider = (self._with_offset(*model) for model in models)
        return self.inner.squared_residuals(
            [(weights, [f for f in factors if f is not None]) for weights, factors in wider]
        )

    def tucker_residual(self, core: Tensor, factors: Matrices) -> float:
        return self.inner.tucker_residual(*self._with_offset(core, factors))

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        sums = self.inner.slice_sums(*self._with_offset(scales, factors), mode)
        sums[1] = self.slice_squares(mode)
        return sums

    def slice_squares(self, mode: int) -> Tensor:
        return self.inner.slice_sums(self._weight, self._rows, mode)[0]

    @cached_property
    def _complete(self) -> Held:
        """With the offset in any missing cells, which are then zeros once it is taken off."""
        return self._filled(self._weight.view([1] * len(self.shape)), self._rows)

    def _filled(self, core: Tensor, factors: Matrices) -> Held:
        missing = self.inner.missing
        return missing.filled(core, factors) if missing else self.inner  # type: ignore[return-value]

    def _projected(self, matrices: Matrices) -> list[Tensor]:
        pairs = zip(converted(matrices, torch.float64), self.offset, strict=True)
        return [vector if matrix is None else matrix @ vector for matrix, vector in pairs]

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        chain = self._complete.ttm_chain(matrices)
        return (chain - khatri_rao(self._projected(matrices)).view(chain.shape)).to(chain.dtype)

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        return (self.ttm_chain(without(matrices, mode)) for mode in schedule)

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        return self.inner.chain_workspace(ranks)

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        """The unfolding is S − u vᵀ with v of length 1, so its Gram matrix needs only S v more."""
        along = self._complete.ttm_chain(converted(without(self._rows, mode), self.dtype))
        fibre = along.double().flatten()
        rest = fibre - self._weight * self._rows[mode][0]
        left = torch.stack([rest, -fibre], 1)
        left = left if basis is None else basis.double() @ left
        return self._complete.gram(mode, basis) + left @ torch.stack([rest, fibre])

    def gram_workspace(self, mode: int, rows: int) -> int:
        return self.inner.gram_workspace(mode, rows)

    def cross(self, mode: int, other: Tensor) -> Tensor:
        along = mode_products(other.double(), without(self._rows, mode)).reshape(-1, 1)
        return self._complete.cross(mode, other) - along * self._weight * self._rows[mode]

    def truncated(self, mode: int, basis: Tensor) -> TtmOperand:
        if (smaller := self._complete.truncated(mode, basis)) is self._complete:
            return self
        offset = self._projected([basis if m == mode else None for m in range(len(self.shape))])
        return CentredOperand(smaller, offset)  # type: ignore[arg-type]

    @property
    def copy_bytes(self) -> int:
        return self.budget.held

    def taken(self, mode: int, slices: Tensor, size: int) -> "CentredOperand":
        """As `DenseOperand.taken`."""
        assert isinstance(self.inner, SparseOperand)
        offset = [*self.offset]
        offset[mode] = pad(offset[mode][slices], (0, size - len(slices)))
        return CentredOperand(self.inner.taken(mode, slices, size), offset)

    @property
    def missing(self) -> Incomplete | None:
        return self if self.inner.missing else None

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        assert self.inner.missing is not None
        return self.inner.missing.mask_mttkrps(factors, schedule)

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        return CentredOperand(self._filled(*self._with_offset(core, factors)), self.offset)

    # Centred data has negative values, which these losses refuse.

    def gradient_parts(
        self, factors: Sequence[Tensor], mode: int, loss: Divergence
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def divergence(self, factors: Sequence[Tensor], loss: Divergence) -> Tensor:
        raise NotImplementedError

    def divergence_workspace(self, columns: int) -> int:
        raise NotImplementedError

    def slice_divergences(self, factors: Sequence[Tensor], mode: int, loss: Divergence) -> Tensor:
        raise NotImplementedError
