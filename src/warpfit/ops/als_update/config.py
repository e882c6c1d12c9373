from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.device import DeviceSpec

SIDE = 16  # a block is SIDE × SIDE threads
_PADDED_RANKS = (16, 32, 64, 128)
LARGEST_RANK = _PADDED_RANKS[-1]  # a larger normal matrix does not fit one block's registers
_SHARED_BYTES = 32 << 10
_ROWS_PER_CHUNK = 8192


@dataclass(frozen=True)
class Plan:
    spec: DeviceSpec
    padded_rank: int
    spill: bool  # whether the normal matrix and its inverse go to global memory
    blocks: int  # that share one model's rows in the step
    chunks: int  # blocks that share one component when it is normalised


@lru_cache(maxsize=1024)
def plan(models: int, rank: int, size: int, spec: DeviceSpec) -> Plan:
    padded_rank = smallest_tile(rank, _PADDED_RANKS)
    resident = spec.multiprocessors * min(LARGEST_RANK // padded_rank, 4)
    return Plan(
        spec=spec,
        padded_rank=padded_rank,
        spill=16 * padded_rank**2 > _SHARED_BYTES,
        blocks=min(ceil_div(size, SIDE), max(resident // models, 1)),
        chunks=min(ceil_div(size, _ROWS_PER_CHUNK), ceil_div(resident, models * rank)),
    )
