"""Memory budgets, and refusing a job that cannot fit before it starts."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch

from warpfit.runtime.device import is_gpu
from warpfit.runtime.host import PREFIXES, format_bytes, free_memory

# Asking the system how much is free costs more than a job this small.
_ALWAYS_FITS = 64 << 20
_HUGE_PAGES_FROM = 4 << 20
_REFUSED = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")


def parse_budget(max_memory: float | str | None) -> int | None:
    """Bytes from a number, or from a string such as "4GB" (10⁹ each) or "4GiB" (2³⁰ each)."""
    if max_memory is None:
        return None
    if isinstance(max_memory, str):
        found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", max_memory.lower())
        if found:
            base = 1024 if found[3] else 1000
            return int(float(found[1]) * base ** PREFIXES.index(found[2] or ""))
    elif isinstance(max_memory, Real) and 0 < max_memory < float("inf"):
        return int(max_memory)
    raise ValueError(f"max_memory must be bytes or a size such as '4GB', not {max_memory!r}")


def room(device: torch.device, wanted: int, budget: int | None = None) -> int:
    """How many of `wanted` bytes can be allocated on `device` within `budget`."""
    if budget is not None:
        wanted = min(wanted, budget)
    if wanted <= _ALWAYS_FITS:
        return wanted
    if not is_gpu(device):
        return min(wanted, free_memory())
    free = torch.cuda.mem_get_info(device)[0]
    if free < wanted:
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(wanted, free)


def require(
    needed: int, device: torch.device, remedy: str, budget: int | None = None, held: int = 0
) -> None:
    """Raise unless `needed` more bytes fit, for a job that has allocated `held` already."""
    if budget is not None and held + needed > budget:
        limit = f"max_memory is {format_bytes(budget)}. Raise it"
    elif (available := room(device, needed)) < needed:
        limit = f"'{device}' has room for {format_bytes(held + available)}. {remedy}"
    else:
        return
    least = format_bytes(held + needed, math.ceil)  # so that asking for as much is enough
    raise MemoryError(f"this job needs at least {least}, but {limit}")


def halved(count: int, fits: Callable[[int], bool]) -> int:
    """Halve `count` until it fits, or is 1."""
    while count > 1 and not fits(count):
        count = (count + 1) // 2
    return count


def most_at_once(
    count: int, needed: Callable[[int], int], device: torch.device, budget: int | None = None
) -> int:
    """How many of `count` jobs side by side have the bytes `needed`, or 1."""
    return halved(count, lambda count: room(device, size := needed(count), budget) >= size)


@dataclass
class Budget:
    """The memory of a job on `device`: at most `limit` bytes, of which `held` are taken."""

    device: torch.device
    limit: int | None = None
    held: int = 0

    def require(self, needed: int, remedy: str) -> None:
        """Raise MemoryError unless so many more bytes can be had."""
        require(needed, self.device, remedy, self.limit, self.held)

    @contextmanager
    def setting_aside(self, needed: int, remedy: str) -> Iterator[None]:
        """`require`, for bytes that are free again after the block."""
        self.require(needed, remedy)
        yield

    def make_room(self, needed: int) -> bool:
        """Whether so many more bytes can be had. What is kept only for speed gives way to them."""
        spare = None if self.limit is None else self.limit - self.held
        return room(self.device, needed, spare) >= needed

    def most_at_once(self, count: int, needed: Callable[[int], int]) -> int:
        return halved(count, lambda count: self.make_room(needed(count)))

    def reserve_wave(self, count: int, needed: Callable[[int], int], remedy: str) -> int:
        """How many of `count` models can be fitted side by side. It raises if not even one can."""
        self.require(needed(size := self.most_at_once(count, needed)), remedy)
        return size

    def after(self, taken: int, remedy: str) -> "Budget":
        """What is left once so many more bytes are taken."""
        self.require(taken, remedy)
        return Budget(self.device, self.limit, self.held + taken)


def empty(
    shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """An output. Large ones on the host come from NumPy, whose huge pages fill much faster."""
    dtype = dtype or like.dtype
    if like.is_cpu and (size := math.prod(shape) * dtype.itemsize) >= _HUGE_PAGES_FROM:
        return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)
    if not shape:
        return like.new_empty((), dtype=dtype)
    return like.new_empty(*shape, dtype=dtype)  # quicker to parse than a tuple


def allocate(
    shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The same for a result that goes to the user."""
    try:
        return empty(shape, like, dtype)
    except (torch.OutOfMemoryError, MemoryError):
        size = format_bytes(math.prod(shape) * (dtype or like.dtype).itemsize)
        raise MemoryError(
            f"the result needs {size}, which '{like.device}' has no room for. Compute it in parts"
        ) from None


class working_on:
    """Make `device` current, keep autocast out, and report exhaustion as `MemoryError`."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index if is_gpu(device) else -1

    def __enter__(self) -> None:
        self._previous = torch.cuda._exchange_device(self._index)
        self._no_autocast = torch._C._DisableAutocast()
        self._no_autocast.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._no_autocast.__exit__(None, None, None)
        torch.cuda._maybe_exchange_device(self._previous)
        if isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(". ".join(str(error).split(". ")[:3])) from None
        if isinstance(error, RuntimeError) and (asked := _REFUSED.search(str(error))):
            size = format_bytes(int(asked[1]))
            raise MemoryError(f"the memory is full: {size} more could not be allocated") from None
