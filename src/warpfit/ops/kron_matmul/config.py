from dataclasses import dataclass

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import DeviceSpec

THREADS = 256
_MOST_RESIDENT = 4
_MOST_CELLS = 128 * 128  # of a sample; cuBLAS is efficient on larger ones


@dataclass(frozen=True)
class Plan:
    band: int  # rows of a result that one block makes
    tall: int  # rows of a thread's tile
    shared: int
    grid: tuple[int, int]


def _pitch(length: int) -> int:
    """As in kron_matmul.cu."""
    return 4 * (ceil_div(length, 4) | 1)


def plan(
    count: int, given: tuple[int, int], made: tuple[int, int], itemsize: int, spec: DeviceSpec
) -> Plan | None:
    """None if the kernel does not suit these sizes."""
    if not count or max(given[0] * given[1], made[0] * made[1]) > _MOST_CELLS:
        return None
    # Few samples are cut into bands to fill the GPU. There are three cuts, to limit compilation.
    quads = ceil_div(made[0], 4)
    bands = next(n for n in (quads, 4, 1) if n == 1 or n * count <= 2 * spec.multiprocessors)
    band = 4 * ceil_div(quads, bands)
    cells = given[0] * _pitch(given[1]) + given[1] * _pitch(made[1]) + sum(given) * _pitch(band)
    if (shared := cells * itemsize) > spec.shared_memory:
        return None
    resident = min(spec.shared_memory // shared, _MOST_RESIDENT)
    rounds = ceil_div(count, resident * spec.multiprocessors)
    grid = ceil_div(count, rounds), ceil_div(made[0], band)
    return Plan(band, 1 if band <= 16 else 4, shared, grid)
