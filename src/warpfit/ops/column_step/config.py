from dataclasses import dataclass

from warpfit.ops.column_step.rule import SPARSE
from warpfit.ops.tiling import MOST_GRID_ROWS, MOST_THREADS, ceil_div
from warpfit.runtime.device import DeviceSpec

LARGEST_RANK = 64  # its normal matrix lies in shared memory
PLANES = 16  # doubles for each row, as column_step.cu lays them out
_MOST_BLOCKS = 256  # of a crew
_LEAST_THREADS = 128


@dataclass(frozen=True)
class Plan:
    threads: int
    blocks: int  # of a crew
    shared: int
    spilt: int = 0  # bytes for each crew, if the planes are in global memory


def work_bytes(size: int, blocks: int = _MOST_BLOCKS) -> int:
    return 8 * PLANES * (size + 1) + 32 * blocks


def plan(kind: int, searches: bool, crews: int, rank: int, size: int, spec: DeviceSpec) -> Plan:
    """A column too long for shared memory is shared among blocks that wait for each other."""
    normal = 16 * ceil_div(rank**2, 2)
    if kind == SPARSE:  # whose rows do not depend on each other
        return Plan(_LEAST_THREADS, min(ceil_div(size, _LEAST_THREADS), MOST_GRID_ROWS), normal)
    declared = 1024 + 16 * LARGEST_RANK + 96 * spec.warp  # by the kernel itself, and some to spare
    fits = normal + work_bytes(size, 0) + declared <= spec.shared_memory
    most = 1 if fits else min(max(spec.multiprocessors // crews, 1), _MOST_BLOCKS)
    items = spec.warp * ceil_div(size + 1, spec.warp) * (2 if searches else 1)
    blocks = min(ceil_div(items, 2 * _LEAST_THREADS), most)
    threads = spec.warp * ceil_div(
        items, blocks * ceil_div(items, blocks * MOST_THREADS) * spec.warp
    )
    if fits:
        return Plan(threads, 1, normal + work_bytes(size, 0))
    return Plan(threads, blocks, normal, work_bytes(size, blocks))
