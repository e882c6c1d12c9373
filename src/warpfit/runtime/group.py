"""The processes that share a job. All must make the same calls in the same order."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from warpfit.runtime.memory import working_on

Item = TypeVar("Item")

_SHARED_ERRORS = (ValueError, TypeError, MemoryError, OSError)


class Group:
    """`device` is the device whose tensors the backend sends. No `processes` means one alone."""

    def __init__(self, processes: Any = None, device: torch.device | None = None) -> None:
        self._processes, self._device = processes, device or torch.device("cpu")
        self.rank: int = 0 if processes is None else processes.rank()
        self.size: int = 1 if processes is None else processes.size()

    def close(self) -> None:
        """Gloo's threads end with the last reference. If they outlive Python, they abort it."""
        dist.destroy_process_group(self._processes)
        self._processes = None

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        try:
            with working_on(self._device):
                yield
        except RuntimeError as error:
            # Gloo puts a source file's name before its first sentence.
            cause = re.split(r"\. |\n", re.sub(r"^\[.*?\] ", "", str(error)))[0]
            raise ConnectionError(f"another process of this job has failed ({cause})") from error

    def all_reduce(self, values: Tensor) -> Tensor:
        if self._processes is None:
            return values
        summed = values.to(self._device, memory_format=torch.contiguous_format, copy=True)
        with self._exchanging():
            dist.all_reduce(summed, group=self._processes)
        return summed.to(values.device)

    def agreed(self, values: Tensor) -> Tensor:
        """The first process's, so that a last bit cannot make the processes part ways."""
        return self.all_reduce(torch.zeros_like(values) if self.rank else values)

    def any(self, flag: bool) -> bool:
        if self._processes is None:
            return flag
        return bool(self.all_reduce(torch.tensor([float(flag)], device=self._device)))

    def all_gather(self, item: Item) -> list[Item]:
        items = [item] * self.size
        if self._processes is not None:
            with self._exchanging():
                dist.all_gather_object(items, item, self._processes)
        return items

    def broadcast(self, item: Item) -> Item:
        if self._processes is None:
            return item
        items = [item]
        with self._exchanging():
            dist.broadcast_object_list(items, group=self._processes, group_src=0)
        return items[0] if self.rank else item

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in the block is raised in every process. The block must exchange nothing."""
        try:
            yield
        except Exception as error:
            kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
            self.all_gather(kind(f"{error} (in process {self.rank})"))
            raise
        if elsewhere := next(filter(None, self.all_gather(None)), None):
            raise elsewhere

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.all_gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ValueError(
                        f"{name} must be the same in every process, but is {value} in process 0 "
                        f"and {theirs.get(name)} in process {rank}"
                    )


ALONE = Group()
