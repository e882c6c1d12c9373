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

_TOLD = (ValueError, TypeError, MemoryError, OSError)


class Group:
    """`wire` is the device whose tensors the backend sends. No `processes` means one alone."""

    def __init__(self, processes: Any = None, wire: torch.device | None = None) -> None:
        self._processes, self._wire = processes, wire or torch.device("cpu")
        self.rank: int = 0 if processes is None else processes.rank()
        self.size: int = 1 if processes is None else processes.size()

    def close(self) -> None:
        """Gloo's threads end with the last reference. If they outlive Python, they abort it."""
        dist.destroy_process_group(self._processes)
        self._processes = None

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        try:
            with working_on(self._wire):
                yield
        except RuntimeError as error:
            # Gloo puts a source file's name before its first sentence.
            cause = re.split(r"\. |\n", re.sub(r"^\[.*?\] ", "", str(error)))[0]
            raise ConnectionError(f"another process of this job has failed ({cause})") from error

    def all_reduce(self, values: Tensor) -> Tensor:
        if self._processes is None:
            return values
        summed = values.to(self._wire, memory_format=torch.contiguous_format, copy=True)
        with self._exchanging():
            dist.all_reduce(summed, group=self._processes)
        return summed.to(values.device)

    def agreed(self, values: Tensor) -> Tensor:
        """The first process's, so that a last bit cannot make the processes part ways."""
        return self.all_reduce(torch.zeros_like(values) if self.rank else values)

    def any(self, flag: bool) -> bool:
        if self._processes is None:
            return flag
        return bool(self.all_reduce(torch.tensor([float(flag)], device=self._wire)))

    def gathered(self, item: Item) -> list[Item]:
        items = [item] * self.size
        if self._processes is not None:
            with self._exchanging():
                dist.all_gather_object(items, item, self._processes)
        return items

    def of_first(self, item: Item) -> Item:
        if self._processes is None:
            return item
        items = [item]
        with self._exchanging():
            dist.broadcast_object_list(items, group=self._processes, group_src=0)
        return items[0] if self.rank else item

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in the block is raised in every process. The block must exchange nothing."""
        try:
            yield
        except Exception as error:
            kind = next((kind for kind in _TOLD if isinstance(error, kind)), RuntimeError)
            self.gathered(kind(f"{error} (in process {self.rank})"))
            raise
        if told := next(filter(None, self.gathered(None)), None):
            raise told

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.gathered(facts)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ValueError(
                        f"{name} must be the same in every process, but is {value} in process 0 "
                        f"and {theirs.get(name)} in process {rank}"
                    )
