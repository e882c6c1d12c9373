from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from warpfit.ops.tiling import BLOCK_OVERHEAD, MOST_THREADS, WARP, ceil_div, vector_width
from warpfit.runtime.device import DeviceSpec

_MOST_HELD = 192  # registers for a thread's rows of the factor and its sums
_START_STEPS = 4  # what a block's start and end cost, in steps
_MOST_WAVES = 8


@dataclass(frozen=True)
class Plan:
    itemsize: int
    depth_last: bool
    outputs: int
    vector: int
    bands: int  # of 8 components, for each warp
    team: int  # warps that share rows, each with its own components
    tiles: int  # of 16 rows, for each warp
    warps: int
    resident: int  # blocks on a multiprocessor
    depth: int  # of a step
    stages: int
    steps: int = 0  # that one block sums

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.warps // self.team

    @property
    def packed_bytes(self) -> int:
        return 128 * self.depth * self.bands * self.team

    @property
    def shared_memory(self) -> int:
        padding = 8 * self.itemsize * self.rows if self.depth_last else 16 * self.depth
        stage = self.rows * self.depth * self.itemsize + padding + self.packed_bytes
        return self.stages * stage + (self.team > 1) * 8 * self.itemsize * WARP * self.warps


def _with_splits(plan: Plan, rows: int, depth: int, models: int, spec: DeviceSpec) -> Plan:
    """Cut the depth so that the last wave of blocks is nearly full."""
    blocks, steps = ceil_div(rows, plan.rows) * models, ceil_div(depth, plan.depth)
    at_once = plan.resident * spec.multiprocessors

    def cost(splits: int) -> int:
        return ceil_div(blocks * splits, at_once) * (ceil_div(steps, splits) + _START_STEPS)

    choices = {max(waves * at_once // blocks, 1) for waves in range(_MOST_WAVES + 1)}
    return replace(plan, steps=ceil_div(steps, min(sorted(choices), key=cost)))


@lru_cache(maxsize=1024)
def plan(
    shape: tuple[int, ...],
    axis: int,
    models_and_rank: tuple[int, ...],
    outputs: int,
    itemsize: int,
    alignment: int,
    spec: DeviceSpec,
) -> Plan | None:
    """For the factor along `axis`. None if the rank is too high for two warps' registers."""
    rows, depth, (models, rank) = shape[axis], shape[1 - axis], models_and_rank
    team = 1 if ceil_div(rank, 8) * (8 + outputs * itemsize) <= _MOST_HELD else 2
    bands = ceil_div(rank, 8 * team)
    held = bands * (8 + outputs * itemsize)
    if held > _MOST_HELD or WARP * bands * team > MOST_THREADS:
        return None
    vector = min(vector_width(shape[1], itemsize), alignment // itemsize)
    # More rows for a warp share each read of the other factor. It must copy a line of them at once.
    tiles = min(4 if held <= 24 and itemsize == 4 else 2 if held <= 84 else 1, 2 * vector)
    tiles = 1 if team > 1 else tiles
    blocks = [(8, 1)] if tiles == 1 else [(4, 2), (4, 1)]
    for (warps, resident), pipeline in product(blocks, [(32, 3), (32, 2), (16, 3), (16, 2)]):
        found = Plan(
            itemsize, axis == 0, outputs, vector, bands, team, tiles, warps, resident, *pipeline
        )
        if resident * found.shared_memory + (resident - 1) * BLOCK_OVERHEAD <= spec.shared_memory:
            return _with_splits(found, rows, depth, models, spec)
    return None
