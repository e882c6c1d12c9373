"""How much more memory this process may take. It imports no PyTorch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PREFIXES = ["", "k", "m", "g", "t"]

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 of control groups leaves empty: the files of the limit and the
# usage, and the figures for cached files, which the kernel drops before it kills.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def format_bytes(count: float, rounded: Callable[[float], int] = round) -> str:
    power = min((len(str(int(count))) - 1) // 3, len(PREFIXES) - 1)
    return f"{rounded(10 * count / 1000**power) / 10:,.1f} {PREFIXES[power].upper()}B"


def _left_by_groups() -> Iterator[int]:
    """A container or a batch job is a control group, and each group above it may have a limit."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controller, own = line.split(":", 2)
        if controller in _MEMORY_FILES:
            limit, usage, cached = _MEMORY_FILES[controller]
            for group in (inner := Path(own.lstrip("/")), *inner.parents):
                folder = _GROUPS / controller / group
                with suppress(OSError, ValueError):  # it is hidden, or its limit is "max"
                    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    figures = map(str.split, (folder / "memory.stat").read_text().splitlines())
                    yield left + sum(int(size) for name, size in figures if name in cached)


def _left_by_ulimit() -> Iterator[int]:
    process = psutil.Process()
    used = process.memory_info()
    for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - size


def free_memory() -> int:
    limits = [*_left_by_groups(), *_left_by_ulimit()] if sys.platform == "linux" else []
    return max(min([psutil.virtual_memory().available, *limits]), 0)
