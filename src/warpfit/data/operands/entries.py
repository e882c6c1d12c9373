"""The entries of a sparse tensor, in the order that each mode's products need."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from warpfit.ops.multilinear import Matrices, mode_product, unfold
from warpfit.ops.sparse_mttkrp import model_sums, sparse_mttkrp
from warpfit.ops.spmm.matrix import SparseMatrix, Term

_SLAB_ELEMENTS = 1 << 22
GRAM_COLUMNS = 8  # at a time, since each takes a number for every fibre
CHAIN_COLUMNS = 128  # at a time, since each takes a copy of a row of every matrix


def _sorted_by(indices: Tensor, values: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    order = indices[mode].argsort(stable=True)
    return indices.index_select(1, order), values[order]


def _run_numbers(indices: Tensor) -> Tensor:
    """For each column, how many times the columns have changed up to it."""
    changes = torch.zeros_like(indices[0])
    changes[1:] = (indices[:, 1:] != indices[:, :-1]).any(0)
    return changes.cumsum_(0)


def _sums(rows: Tensor, values: Tensor, size: int) -> Tensor:
    """By rising `rows`. Unlike PyTorch's on a GPU, they repeat to the last bit."""
    places, one = torch.zeros_like(rows), values.new_ones(1, 1)
    return sparse_mttkrp(rows, [places], values, [one], size, rows_rise=True)[:, 0].contiguous()


def sums_by(places: Tensor, values: Tensor, size: int) -> Tensor:
    """The same for `places` in any order."""
    rows, order = places.sort(stable=True)
    return _sums(rows, values[order], size)


def _in_order(indices: Tensor) -> bool:
    """Whether the columns rise strictly, as those of most CSR matrices do."""
    rises = indices[-1, 1:] > indices[-1, :-1]
    for places in reversed(indices[:-1].unbind()):
        rises = rises.where(places[1:] == places[:-1], places[1:] > places[:-1])
    return bool(rises.all())


def coalesced(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """In lexicographic order, with repeated entries added up."""
    if _in_order(indices):
        return indices, values
    for mode in reversed(range(len(indices))):
        indices, values = _sorted_by(indices, values, mode)
    runs = _run_numbers(indices)
    if not len(runs) or (count := int(runs[-1]) + 1) == len(runs):
        return indices, values
    firsts = torch.searchsorted(runs, torch.arange(count, dtype=runs.dtype, device=runs.device))
    return indices[:, firsts], _sums(runs, values, count)


class Entries:
    """`indices (order, count)` and `values`, as `coalesced` leaves them."""

    def __init__(self, indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> None:
        self.shape, self.count = shape, len(values)
        self.dtype, self.device = values.dtype, values.device
        self._orders = {0: (indices, values)}
        self._matrices: dict[int, SparseMatrix] = {}

    @property
    def indices(self) -> Tensor:
        return self.by(0)[0]

    @property
    def values(self) -> Tensor:
        return self.by(0)[1]

    def _sorted(self, mode: int) -> tuple[Tensor, Tensor]:
        return _sorted_by(*self.by(mode + 1), mode)

    def by(self, mode: int) -> tuple[Tensor, Tensor]:
        """Sorted by `mode`, then by the modes after it in a cycle."""
        mode %= len(self.shape)
        if mode not in self._orders:
            self._orders[mode] = self._sorted(mode)
        return self._orders[mode]

    def matrix(self, mode: int) -> SparseMatrix:
        """For two modes: with `mode` as its rows."""
        if mode not in self._matrices:
            indices, values = self.by(mode)
            shape = (self.shape[mode], self.shape[1 - mode])
            self._matrices[mode] = SparseMatrix(indices[mode], indices[1 - mode], values, shape)
        return self._matrices[mode]

    def write_to(self, cells: Tensor) -> Tensor:
        """Put them in their cells of a dense tensor, which is returned."""
        return cells.index_put_(tuple(self.indices), self.values)

    def mttkrp(self, factors: Sequence[Tensor], mode: int) -> Tensor:
        """`(size, columns)`, from `factors (columns, size)` of any one type."""
        indices, values = self.by(mode)
        used = {m: factor.T for m, factor in enumerate(factors) if m != mode}
        places, matrices = [indices[m] for m in used], [*used.values()]
        values = values.to(matrices[0].dtype)
        return sparse_mttkrp(
            indices[mode], places, values, matrices, self.shape[mode], rows_rise=True
        )

    def mttkrp_of_models(self, factors: Sequence[Tensor], mode: int) -> Tensor:
        """The same for `factors (models, rank, size)`, in the shape of the mode's."""
        product = self.mttkrp([factor.flatten(0, 1) for factor in factors], mode)
        return product.T.contiguous().view(factors[mode].shape)

    def model_sums(self, factors: Sequence[Tensor], mode: int, term: Term, scale: float) -> Tensor:
        """As the op of that name, in the type of the factors."""
        indices, values = self.by(mode)
        return model_sums(indices, values.to(factors[0].dtype), factors, mode, term, scale)

    def slice_squares(self, mode: int) -> Tensor:
        indices, values = self.by(mode)
        return _sums(indices[mode], values.square(), self.shape[mode]).double()

    def slice_sums(self, scales: Tensor, factors: Matrices, mode: int) -> Tensor:
        """As `FullOperand.slice_sums` over the entries alone, and then the model's own squares."""
        rising = Entries(*self.by(mode), self.shape)  # in the order that `_sums` needs
        rows = [factor for factor in factors if factor is not None]
        at = rising.cp_at(scales, rows) if scales.ndim == 1 else rising.tucker_at(scales, factors)
        model, values = torch.cat([scales.new_empty(0), *at]), rising.values.double()
        roots = values - model, values, torch.ones_like(values), model
        return torch.stack([_sums(rising.indices[mode], r * r, self.shape[mode]) for r in roots])

    def taken(self, mode: int, slices: Tensor, size: int) -> "Entries":
        """Those of some rising `slices`, which are numbered anew among `size`."""
        numbers = self.indices.new_full((self.shape[mode],), -1)
        numbers[slices] = torch.arange(len(slices), dtype=numbers.dtype, device=self.device)
        indices = self.indices[:, kept := numbers[self.indices[mode]] >= 0].contiguous()
        indices[mode] = numbers[indices[mode]]
        return Entries(
            indices, self.values[kept], (*self.shape[:mode], size, *self.shape[mode + 1 :])
        )

    def ttm_chain(self, matrices: Matrices) -> Tensor:
        """An MTTKRP with a column for every combination of the matrices' rows."""
        given = {mode: matrix for mode, matrix in enumerate(matrices) if matrix is not None}
        kept = [mode for mode in range(len(self.shape)) if mode not in given]
        if not kept:
            last = min(given, key=lambda mode: self.shape[mode] / len(given[mode]))
            rest = [None if mode == last else matrix for mode, matrix in given.items()]
            return mode_product(self.ttm_chain(rest), given[last], last)
        sizes, ranks = [self.shape[mode] for mode in kept], [len(m) for m in given.values()]
        indices, values = self.by(kept[0])
        rows = indices[kept[0]]
        if len(kept) > 1:
            rows = reduce(lambda r, m: r * self.shape[m] + indices[m], kept[1:], rows.long())
            rows, order = rows.sort(stable=True)
            indices, values = indices[:, order].long(), values[order]
        if not given:
            return values.new_zeros(math.prod(sizes)).index_put_((rows,), values).view(sizes)

        values = values.to(next(iter(given.values())).dtype)
        out = values.new_empty(math.prod(sizes), math.prod(ranks))
        places, numbers = (
            [indices[mode] for mode in given],
            torch.arange(out.shape[1]).to(out.device),
        )
        for columns, part in zip(
            numbers.split(CHAIN_COLUMNS), out.split(CHAIN_COLUMNS, 1), strict=True
        ):
            picks = [columns // math.prod(ranks[i + 1 :]) % rank for i, rank in enumerate(ranks)]
            factors = [m.T[:, pick] for m, pick in zip(given.values(), picks, strict=True)]
            part.copy_(sparse_mttkrp(rows, places, values, factors, len(out), rows_rise=True))
        return out.view(*sizes, *ranks).movedim([*range(len(self.shape))], [*kept, *given])

    def gram(self, mode: int, basis: Tensor) -> Tensor:
        """`basis @ G`: onto the mode's fibres that have entries, and back."""
        indices, values = self.by(mode + 1)  # which keeps each fibre together
        if not len(values):
            return torch.zeros_like(basis)
        fibres = _run_numbers(indices[[m for m in range(len(self.shape)) if m != mode]])
        count, rows = int(fibres[-1]) + 1, indices[mode]
        back, back_values = _sorted_by(torch.stack([rows, fibres]), values, 0)

        def there_and_back(some: Tensor) -> Tensor:
            sums = sparse_mttkrp(fibres, [rows], values, [some.T], count, rows_rise=True)
            size = self.shape[mode]
            return sparse_mttkrp(back[0], [back[1]], back_values, [sums], size, rows_rise=True).T

        return torch.cat([*map(there_and_back, basis.split(GRAM_COLUMNS))])

    def cross(self, mode: int, other: Tensor) -> Tensor:
        """The unfolding of the dense `other` times the transpose of the entries'."""
        indices, values = self.by(mode)
        rest = [m for m in range(len(self.shape)) if m != mode]
        fibres = reduce(
            lambda f, m: f * self.shape[m] + indices[m], rest[1:], indices[rest[0]].long()
        )
        rows, columns = indices[mode].long(), [unfold(other, mode).T]
        return sparse_mttkrp(rows, [fibres], values, columns, self.shape[mode], rows_rise=True).T

    def _slabs(self, width: int) -> Sequence[Tensor]:
        step = max(_SLAB_ELEMENTS // max(width, 1), 1)
        return self.indices.split(step, 1) if len(self.values) else ()

    def cp_at(self, weights: Tensor, factors: Sequence[Tensor]) -> Iterator[Tensor]:
        """A CP model at the entries, in float64 pieces."""
        rows = [factor.T.double().contiguous() for factor in factors]
        for places in self._slabs(len(weights)):
            picked = (matrix.index_select(0, i) for matrix, i in zip(rows, places, strict=True))
            yield reduce(Tensor.mul_, picked) @ weights

    def tucker_at(self, core: Tensor, factors: Matrices) -> Iterator[Tensor]:
        """The same for a Tucker model."""
        given = {
            mode: matrix.T.contiguous() for mode, matrix in enumerate(factors) if matrix is not None
        }
        kept = [mode for mode in range(core.ndim) if mode not in given]
        core = core.permute(*kept, *given)
        for places in self._slabs(math.prod(core.shape[len(kept) or 1 :])):
            rows = [matrix.index_select(0, places[mode]) for mode, matrix in given.items()]
            partial = core[tuple(places[kept])] if kept else rows.pop(0) @ unfold(core, 0)
            for row in rows:
                partial = row[:, None] @ partial.reshape(*row.shape, -1)
            yield partial.flatten()
