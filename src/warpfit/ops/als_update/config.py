from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div, smallest_tile, vector_width
from warpfit.runtime.device import DeviceSpec

SIDE = 16  # a block is SIDE × SIDE threads
_PADDED_RANKS = (16, 32, 64, 128)
_LARGEST_RANK = _PADDED_RANKS[-1]  # a larger normal matrix does not fit one block's registers
_SHARED_BYTES = 32 << 10
_ROWS_PER_CHUNK = 8192
_MOST_TURNS = 4  # of a block over its rows, beyond which tensor cores repay more launches


@dataclass(frozen=True)
class Plan:
    spec: DeviceSpec
    padded_rank: int
    spill: bool  # whether the normal matrix and its inverse go to global memory
    blocks: int  # that share one model's rows in the step
    chunks: int  # blocks that share one component when it is normalised
    fused: bool  # whether each block inverts for itself, and makes its own products


@dataclass(frozen=True)
class LongPlan:
    padded_rank: int
    rows: int
    vector: int
    programs: int  # for each model
    warps: int
    stages: int


@lru_cache(maxsize=1024)
def plan(models: int, rank: int, size: int, spec: DeviceSpec) -> Plan:
    padded_rank = smallest_tile(rank, _PADDED_RANKS)
    resident = spec.multiprocessors * min(_LARGEST_RANK // padded_rank, 4)
    blocks = min(ceil_div(size, SIDE), max(resident // models, 1))
    is_long = size > _MOST_TURNS * SIDE * blocks and spec.slowdown(8) == 1
    return Plan(
        spec=spec,
        padded_rank=padded_rank,
        spill=16 * padded_rank**2 > _SHARED_BYTES,
        blocks=blocks,
        chunks=min(
            ceil_div(size, _ROWS_PER_CHUNK), ceil_div(8 * spec.multiprocessors, models * rank)
        ),
        fused=rank <= _LARGEST_RANK and not is_long,
    )


@lru_cache(maxsize=1024)
def plan_long(shape: tuple[int, ...], itemsize: int, spec: DeviceSpec) -> LongPlan | None:
    """None above the rank whose three matrices fit the registers."""
    models, rank, size = shape
    padded_rank = smallest_tile(rank, (16, 32, 64))
    if rank > padded_rank or spec.slowdown(8) > 1:
        return None
    # More warps would each repeat the others' loads from shared memory, and fewer would spill.
    rows, warps = {16: (32, 1), 32: (16, 2), 64: (16, 8)}[padded_rank]
    programs = min(ceil_div(size, rows), max(spec.multiprocessors * 8 // warps // models, 1))
    return LongPlan(padded_rank, rows, vector_width(size, itemsize), programs, warps, stages=3)
