"""How one mode's slices are dealt out among processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.wrappers import is_instance
from warpfit.runtime.group import ALONE, Group

Factor = TypeVar("Factor", Tensor, Tensor | None)


@dataclass(frozen=True)
class Shard:
    """This process's slices, along `mode`, of a tensor of `shape`. They follow the last one's."""

    values: Any
    mode: int
    shape: tuple[int, ...]
    group: Group

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stand_in(self) -> Any:
        """One slice of ones."""
        shape = (*self.shape[: self.mode], 1, *self.shape[self.mode + 1 :])
        if isinstance(self.values, Tensor):
            return self.values.new_ones(shape)
        return np.ones(shape, self.values.dtype)


class Replicated(NamedTuple):
    """Data that every process of the group has whole, for a job that deals it out itself."""

    values: Any
    group: Group


def is_sharded(x: Any) -> bool:
    return isinstance(x, Shard) or is_instance(x, "torch.distributed.tensor", "DTensor")


def local_part(x: Any, name: str) -> Any:
    """A `Shard` for a sharded DTensor, and a tensor for a replicated one. All else is left."""
    if isinstance(x, Shard) or not is_sharded(x):
        return x
    values = x.detach().to_local()
    cuts = [(axis, way) for axis, way in enumerate(x.placements) if not way.is_replicate()]
    if not cuts:
        return values
    (axis, way), *others = cuts
    if others or type(way).__name__ != "Shard":
        raise ValueError(
            f"{name} must be sharded along one mode only, but its placements are {x.placements}. "
            f"Use {name}.redistribute"
        )
    group = Group(x.device_mesh.get_group(axis), values.device)
    return Shard(values, way.dim % x.ndim, tuple(x.shape), group)


class Shards:
    """The processes hold `sizes` slices of `mode`, in turn. Other modes are whole in each.

    A process that has none works on a stand-in slice, and adds nothing to any sum.
    """

    def __init__(self, group: Group, mode: int | None, sizes: Sequence[int]) -> None:
        self.group, self.mode, self.sizes = group, mode, sizes
        self.idle = not sizes[group.rank]
        self.first = 0 if self.idle else sum(sizes[: group.rank])
        self.size = max(sizes[group.rank], 1)

    @classmethod
    def whole_in(cls, group: Group) -> "Shards":
        """No mode is cut, but the processes still keep in step."""
        return cls(group, None, [1] * group.size)

    def all_reduce(self, values: Tensor, mode: int | None = None) -> Tensor:
        """Complete a sum over this process's cells, or over its slices of `mode`."""
        if mode not in (None, self.mode):
            return values
        return self.group.all_reduce(torch.zeros_like(values) if self.idle else values)

    def own(self, values: Tensor, mode: int, axis: int = -1) -> Tensor:
        """This process's part of `values`, whose `axis` is `mode`, if it is not that already."""
        if mode != self.mode or values.shape[axis] == self.size:
            return values
        return values.narrow(axis, self.first, self.size).contiguous()

    def whole(self, values: Tensor, mode: int, axis: int = -1) -> Tensor:
        """Every process's own part of `values`, joined."""
        if mode != self.mode:
            return values
        shape = [*values.shape]
        shape[axis] = sum(self.sizes)
        joined = values.new_zeros(shape)
        joined.narrow(axis, self.first, self.size).copy_(self.own(values, mode, axis))
        return self.all_reduce(joined)

    def lengths(self, rows: Tensor, mode: int) -> Tensor:
        """Of whole rows along `mode`, as a column."""
        own = torch.linalg.vector_norm(self.own(rows, mode), dim=-1, keepdim=True)
        if mode != self.mode:
            return own
        return self.all_reduce(own.double().square()).sqrt().to(rows.dtype)

    def owned(self, factors: Sequence[Factor]) -> list[Factor]:
        return [f if f is None else self.own(f, mode) for mode, f in enumerate(factors)]

    def joined(self, factors: Sequence[Factor]) -> list[Factor]:
        return [f if f is None else self.whole(f, mode) for mode, f in enumerate(factors)]


UNSHARDED = Shards(ALONE, None, [1])


def shards_of(shard: Shard, name: str) -> Shards:
    """Every process learns the others' sizes, and refuses those that do not fit together."""
    group, mode, shape = shard.group, shard.mode, shard.shape
    advice = "Give DTensor.from_local the whole shape and stride if the shards are uneven"
    found = group.all_gather((tuple(shard.values.shape), mode, shape))
    for rank, (local, *whole) in enumerate(found):
        if whole != [mode, shape]:
            raise ValueError(
                f"{name} has shape {shape} and is sharded along mode {mode} in process "
                f"{group.rank}, but {whole[1]} and mode {whole[0]} in process {rank}. {advice}"
            )
        others = local[:mode] + local[mode + 1 :]
        if 0 not in local and (len(local), others) != (
            len(shape),
            shape[:mode] + shape[mode + 1 :],
        ):
            raise ValueError(
                f"the shard of {name} in process {rank} has shape {local}, which does not fit a "
                f"tensor of shape {shape} that is sharded along mode {mode}"
            )
    sizes = [0 if 0 in local else local[mode] for local, *_ in found]
    if sum(sizes) != shape[mode]:
        raise ValueError(
            f"the shards of {name} have {sizes} slices along mode {mode}, but its shape is "
            f"{shape}. {advice}"
        )
    group.require_same({f"the dtype of {name}": str(shard.values.dtype)})
    return Shards(group, mode, sizes)
