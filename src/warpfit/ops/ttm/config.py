from dataclasses import dataclass
from functools import lru_cache

import torch

from warpfit.ops.tiling import ceil_div, smallest_tile, steps_per_split, vector_width
from warpfit.runtime.device import Card
from warpfit.runtime.precision import Precision, dot_precision

_MOST_COLUMNS = 128  # whose sums fit a thread's registers


@dataclass(frozen=True)
class Tiles:
    rows: int  # a tile's extent over (before, after)
    columns: int
    depth: int
    vector: int
    steps: int  # tiles of depth that one block sums
    stages: int


@dataclass(frozen=True)
class Plan(Tiles):
    arithmetic: str  # an `input_precision` of Triton's dot
    warps: int


@dataclass(frozen=True)
class HalvesPlan(Tiles):
    capability: int
    low_halves: bool
    resident: int = 1
    prefetch: str = ".L2::128B"

    @property
    def shared_memory(self) -> int:
        return 4 * self.stages * (self.rows + self.columns) * self.depth


def _steps(shape: tuple[int, ...], columns: int, tile: tuple[int, int, int], card: Card) -> int:
    before, depth, after = shape
    blocks = ceil_div(before * after, tile[0]) * ceil_div(columns, tile[1])
    return steps_per_split(ceil_div(depth, tile[2]), blocks, card)


def _contiguous(shape: tuple[int, ...]) -> int:
    _, depth, after = shape
    return depth if after == 1 else after


@lru_cache(maxsize=1024)
def plan(
    shape: tuple[int, ...], columns: int, dtype: torch.dtype, precision: Precision, card: Card
) -> Plan:
    tile_columns = smallest_tile(columns, (16, 32, 64))
    tile = (128, tile_columns, 128 // dtype.itemsize)
    return Plan(
        *tile,
        vector=vector_width(_contiguous(shape), dtype.itemsize),
        steps=_steps(shape, columns, tile, card),
        stages=3,
        arithmetic=dot_precision(precision, dtype),
        warps=4 if tile_columns <= 32 else 8,
    )


@lru_cache(maxsize=1024)
def plan_halves(
    shape: tuple[int, ...], columns: int, alignment: int, precision: Precision, card: Card
) -> HalvesPlan:
    tile_columns = 8 * ceil_div(columns, 8 * ceil_div(columns, _MOST_COLUMNS))
    tile = (128, tile_columns, 32)
    return HalvesPlan(
        *tile,
        vector=min(vector_width(_contiguous(shape), 4), alignment // 4),
        steps=_steps(shape, columns, tile, card),
        stages=3,
        capability=card.capability,
        low_halves=precision != "fast",
    )
