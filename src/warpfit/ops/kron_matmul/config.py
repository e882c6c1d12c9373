from collections.abc import Sequence
from dataclasses import dataclass

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import DeviceSpec

THREADS, ONE_SAMPLE_THREADS = 256, 512
_MOST_CORE_BYTES = 32 << 20  # a larger one takes longer to read than three launches do
_MOST_RESIDENT = 4
_MOST_CELLS = 128 * 128  # of a sample; cuBLAS is efficient on larger ones
Pair = tuple[int, int]


@dataclass(frozen=True)
class Plan:
    band: int  # rows of a result that one block makes
    tall: int  # rows of a thread's tile
    shared: int
    grid: tuple[int, int]


def _pitch(length: int) -> int:
    """As in panels.cuh."""
    return 4 * (ceil_div(length, 4) | 1)


def _stage_cells(given: Pair, made: Pair) -> int:
    return given[0] * _pitch(given[1]) + given[1] * _pitch(made[1]) + sum(given) * _pitch(made[0])


def plan(count: int, given: Pair, made: Pair, itemsize: int, spec: DeviceSpec) -> Plan | None:
    """None if the kernel does not suit these sizes."""
    if not count or max(given[0] * given[1], made[0] * made[1]) > _MOST_CELLS:
        return None
    # Few samples are cut into bands to fill the GPU. There are three cuts, to limit compilation.
    quads = ceil_div(made[0], 4)
    bands = next(n for n in (quads, 4, 1) if n == 1 or n * count <= 2 * spec.multiprocessors)
    band = 4 * ceil_div(quads, bands)
    if (shared := _stage_cells(given, (band, made[1])) * itemsize) > spec.shared_memory:
        return None
    resident = min(spec.shared_memory // shared, _MOST_RESIDENT)
    rounds = ceil_div(count, resident * spec.multiprocessors)
    grid = ceil_div(count, rounds), ceil_div(made[0], band)
    return Plan(band, 1 if band <= 16 else 4, shared, grid)


def plan_one_sample(
    shape: Sequence[int], ranks: Sequence[int], itemsize: int, spec: DeviceSpec
) -> tuple[int, int] | None:
    """The blocks and their shared bytes for a whole layer, or None if it is too large."""
    (m, n, p, q), (a, b, c, d) = shape, ranks
    cells = _stage_cells((m, n), (a, b)) + _stage_cells((c, d), (p, q))
    cells += 4 * ceil_div(a * b + p * q, 4)
    if cells * itemsize > spec.shared_memory or a * b * c * d * itemsize > _MOST_CORE_BYTES:
        return None
    blocks = ceil_div(c * d, ONE_SAMPLE_THREADS // spec.warp)  # a warp for each row of the core
    return min(blocks, spec.multiprocessors), cells * itemsize
