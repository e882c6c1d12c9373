from dataclasses import dataclass

from warpfit.ops.column_step.rule import SPARSE, UNIMODAL
from warpfit.ops.tiling import MOST_GRID_ROWS, MOST_THREADS, ceil_div
from warpfit.runtime.device import DeviceSpec

_STATIC_BYTES = 4096  # of shared memory, that the kernel declares itself
_ROWS_APART = 128  # threads of a block, where rows do not depend on each other


@dataclass(frozen=True)
class Plan:
    threads: int
    blocks: int  # for each model
    shared: int  # bytes of the work planes, or 0 if they are in global memory
    spilt: int  # and then their bytes for each model


def work_bytes(size: int) -> int:
    """As column_step.cu lays them out."""
    return 112 * (size + 1)


def plan(kind: int, size: int, spec: DeviceSpec) -> Plan:
    if kind == SPARSE:
        return Plan(_ROWS_APART, min(ceil_div(size, _ROWS_APART), MOST_GRID_ROWS), 0, 0)
    items, needed = 2 * (size + 1) if kind == UNIMODAL else size, work_bytes(size)
    threads = spec.warp * ceil_div(items, spec.warp * ceil_div(items, MOST_THREADS))
    fits = needed + _STATIC_BYTES <= spec.shared_memory
    return Plan(threads, 1, needed * fits, needed * (not fits))
