from dataclasses import dataclass

from warpfit.ops.tiling import smallest_tile

# PARAFAC2's projections, as solvers/parafac2/polar.py and the CPU's loop both find them.
JITTER = 1e-11  # on a Gram matrix's diagonal. It stands for rows beyond a slice of too low a rank
LEAST_LOADING = 1e-8  # a zero would leave a projection's column free, and hide that it should grow
NO_WEIGHT = 1e-150  # a start's components have none, and count alike

LARGEST_RANK = 256
_SHARED_CELLS = 5000  # which every GPU has room for


@dataclass(frozen=True)
class Plan:
    tile: int  # rows in shared memory at once
    threads: int
    shared: int


def plan(rank: int) -> Plan:
    tile = next(rows for rows in (128, 64, 32, 16) if rank * (rows + 1) <= _SHARED_CELLS)
    return Plan(tile, smallest_tile(rank**2, (128, 256)), 8 * rank * (tile + 1))
