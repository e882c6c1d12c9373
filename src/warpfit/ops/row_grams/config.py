import math
from dataclasses import dataclass
from functools import lru_cache

import torch

from warpfit.ops.tiling import WARP, ceil_div
from warpfit.runtime.device import DeviceSpec

LARGEST_RANK = 64  # of one launch: a slice's sums must fit a warp's registers
_SECTOR = 32  # bytes
WARPS = 4  # of a block
_LONGEST_RUN = 4096  # words whose terms one float32 may add up
_LEAST_WORK = 1024  # words and marks, that repay adding up the splits


def rounding_for(dtype: torch.dtype) -> tuple[float, float]:
    """Two shares for a sum that is taken off the whole, since it has rounding errors.

    Its diagonal is smaller by the first, which keeps the rest positive definite. If less than the
    second is left of an entry of the diagonal, the slice is summed over its observed cells instead.
    """
    return 2 * torch.finfo(dtype).eps, 1e-4 if dtype == torch.float64 else 1 / 32


FLOAT64_ROUNDING = rounding_for(torch.float64)  # for compiled loops


@dataclass(frozen=True)
class Plan:
    spec: DeviceSpec
    bands: int  # of eight components
    run: int  # words of a slice for each warp
    splits: int

    def table_row(self, itemsize: int) -> tuple[int, int]:
        """Its shares, and the values in each, which a lane loads at once.

        The cache's bandwidth limits the kernel, so no slot is left empty. Lanes read four rows at a
        time. Rows of an odd number of sectors spread over the banks.
        """
        slots = math.gcd(self.bands, 16 // itemsize)
        sectors = 8 * self.bands * itemsize // _SECTOR
        return (sectors | 1) * _SECTOR // (slots * itemsize), slots


def applies(shape: tuple[int, ...]) -> bool:
    """The kernel numbers a slice's cells, and has a bit for each mode, in 32 bits."""
    return len(shape) <= 32 and math.prod(shape) // min(shape) <= 1 << 30


@lru_cache(maxsize=1024)
def plan(words: tuple[int, ...], most: int, models: int, rank: int, spec: DeviceSpec) -> Plan:
    """A slice has at `most` so many marks."""
    bands, length = ceil_div(rank, 8), words[1] * words[2]
    # Several waves of warps even out the last. But each split writes a matrix for every slice.
    wanted = spec.multiprocessors * (96 if bands <= 4 else 32)
    splits = min(max(wanted // (models * words[0]), 1), ceil_div(length + most, _LEAST_WORK))
    run = min(ceil_div(length, splits), _LONGEST_RUN)
    run = WARP * ceil_div(run, WARP)
    return Plan(spec, bands, run, ceil_div(length, run))


def workspace(shape: tuple[int, ...], models: int, rank: int, spec: DeviceSpec) -> int:
    """An upper estimate of the bytes that the marks and a call take."""
    cells, marks, needed = math.prod(shape), 0, 0
    whole, rank = 8 * models * max(shape) * rank**2 * (rank > LARGEST_RANK), min(rank, LARGEST_RANK)
    for mode, size in enumerate(shape):
        length = max(shape[:mode] + shape[mode + 1 :])
        words = (size, cells // size // length, ceil_div(length, 32))
        marks += 4 * math.prod(words) + 9 * size
        found = plan(words, cells // size, models, rank, spec)
        tables = 8 * models * (words[1] + length) * (3 * rank + 32)
        needed = max(needed, tables + 8 * models * size * rank**2 * (found.splits + 2))
    return marks + needed + whole
