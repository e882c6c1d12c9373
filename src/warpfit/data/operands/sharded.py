"""An operand of which each process holds some slices, on its device or streamed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Self, cast

from torch import Tensor

from warpfit.data.inputs.shards import Shards
from warpfit.data.operands.partitioned import Part, PartitionedOperand
from warpfit.data.operands.protocols import Held, TtmOperand
from warpfit.ops.multilinear import Matrices
from warpfit.runtime.group import Group
from warpfit.runtime.memory import Budget

Serve = Callable[[Sequence[Tensor], Sequence[int]], Iterator[Tensor]]


class _SharedBudget(Budget):
    """Every process has its own memory, but all must come to the same answer."""

    def __init__(self, own: Budget, group: Group) -> None:
        super().__init__(own.device, own.limit, own.held)
        self._own, self._group = own, group

    def require(self, needed: int, remedy: str) -> None:
        with self._group.sharing_errors():
            self._own.require(needed, remedy)

    @contextmanager
    def setting_aside(self, needed: int, remedy: str) -> Iterator[None]:
        with ExitStack() as stack:
            with self._group.sharing_errors():
                stack.enter_context(self._own.setting_aside(needed, remedy))
            yield

    def make_room(self, needed: int) -> bool:
        return not self._group.any(not self._own.make_room(needed))

    def after(self, taken: int, remedy: str) -> Budget:
        with self._group.sharing_errors():
            return _SharedBudget(self._own.after(taken, remedy), self._group)


class ShardedOperand(PartitionedOperand):
    """Every process gets the same whole results, except from `local`.

    Of the sharded mode's factor it reads only its own slices, and takes just those too.
    """

    def __init__(self, own: Held, shards: Shards) -> None:
        assert shards.mode is not None
        cut = shards.mode
        # Sums cross in this order, since the processes' own layouts may differ.
        super().__init__(cut, [*range(len(own.shape))], own.precision, own.missing is not None)
        self.shards = self._shards = shards
        self.own, self.own_run, self._joins = own, (shards.first, shards.size), True
        self._part = Part(own, cut, lambda values, axis: shards.own(values, cut, axis))
        self.shape = (*own.shape[:cut], sum(shards.sizes), *own.shape[cut + 1 :])
        self.dtype, self.device, self.noise = own.dtype, own.device, own.noise
        self.nnz, self.slowdown = own.nnz, own.slowdown  # only this process's
        self.budget = _SharedBudget(own.budget, shards.group)

    @property
    def local(self) -> Self:
        local = copy(self)
        local._joins = self.shards.mode is None
        return local

    @property
    def replicated(self) -> Self:
        whole = copy(self)
        whole.shards = Shards.whole_in(self.shards.group)
        return whole

    def _combined(self, result: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return self._shards.all_reduce(result)
        return self._shards.whole(result, self.cut, axis)

    def _over_parts(self, work: Callable[[Part], Tensor], axis: int | None = None) -> Tensor:
        return self._combined(work(self._part), axis)

    def _of_mode(self, result: Tensor, mode: int, axis: int = -1) -> Tensor:
        if mode != self.cut:
            return self._combined(result, None)
        return self._combined(result, axis) if self._joins else result

    def _for_mode(self, work: Callable[[Part], Tensor], mode: int) -> Tensor:
        return self._of_mode(work(self._part), mode)

    def _served(
        self, serve: Serve, factors: Sequence[Tensor], schedule: Sequence[int]
    ) -> Iterator[Tensor]:
        own, cut = self._part.factors(factors), self.cut
        for mode, product in zip(schedule, serve(own, schedule), strict=True):
            yield self._of_mode(product, mode)
            if mode == cut and own[cut] is not factors[cut]:
                own[cut].copy_(self._shards.own(factors[cut], cut))

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._served(self.own.mttkrps, factors, schedule)

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._served(self._part.missing.mask_mttkrps, factors, schedule)

    def mttkrp_workspace(self, columns: int, schedule: Sequence[int]) -> int:
        sums = 3 * columns * max(self.shape) * self.dtype.itemsize
        return self.own.mttkrp_workspace(columns, schedule) + sums

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        own, cut = self._part.matrices(matrices), self.cut
        for mode, chain in zip(schedule, self.own.ttm_chains(own, schedule), strict=True):
            yield (
                self._combined(chain, cut) if own[cut] is None else self._of_mode(chain, mode, cut)
            )
            own[mode] = self._part.matrices(matrices)[mode]

    def divergence_workspace(self, columns: int) -> int:
        sums = 6 * columns * max(self.shape) * self.dtype.itemsize
        return self.own.divergence_workspace(columns) + sums

    def chain_workspace(self, ranks: Sequence[int | None]) -> int:
        return self.own.chain_workspace(ranks)

    def gram_workspace(self, mode: int, rows: int) -> int:
        if mode == self.cut:
            return self._bytes_along(mode, 1)
        return self.own.gram_workspace(mode, rows)

    def truncated(self, mode: int, basis: Tensor) -> TtmOperand:
        if mode == self.cut:
            return super().truncated(mode, basis)
        smaller = self.own.truncated(mode, basis)
        return self if self.shards.group.any(smaller is self.own) else self.around(smaller)

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        return self.around(self._part.missing.filled(*self._part.model(core, factors)))

    def around(self, own: TtmOperand) -> "ShardedOperand":
        """With other data in each process's slices."""
        other = ShardedOperand(cast(Held, own), self._shards)
        other.shards = self.shards
        return other
