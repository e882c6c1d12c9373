from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import DeviceSpec

MOST_THREADS = 384  # on a multiprocessor, for their registers
_LEAST_THREADS = 256  # to stage the normal matrix quickly
_MOST_RANK = 192
_MOST_SPAN = {4: 10, 8: 7}  # by the size of a number, for two rows in registers


@dataclass(frozen=True)
class Plan:
    lanes: int  # that share a row
    span: int  # components for each lane
    each: int  # rows for each team of lanes
    threads: int
    blocks: int  # for each model

    @property
    def rows(self) -> int:
        return self.threads // self.lanes * self.each

    @property
    def padded(self) -> int:
        return 4 * ceil_div(self.lanes * self.span, 4)

    def shared_memory(self, itemsize: int) -> int:
        normal = self.lanes * self.span * self.lanes * 16 * ceil_div(self.span * itemsize, 16)
        return normal + itemsize * (self.rows * 4 * (self.padded // 4 | 1) + 4 * self.padded)


@lru_cache(maxsize=1024)
def plan(
    shape: tuple[int, ...], itemsize: int, spec: DeviceSpec, crowded: bool = False
) -> Plan | None:
    """None if the normal matrix is too large for a block.

    `crowded` plans as for a full GPU at any size, so that one binary serves a rank.
    """
    models, rank, size = shape
    at_once = 0 if crowded else MOST_THREADS * spec.multiprocessors
    # Few lanes waste least on shuffles. But more finish sooner, as long as the GPU has room.
    lanes = next((n for n in (1, 2, 4, 8) if rank <= n * _MOST_SPAN[itemsize]), 16)
    while lanes < 16 and rank > 4 * lanes and 2 * lanes * models * size <= at_once:
        lanes *= 2
    span = ceil_div(rank, lanes)
    holds_two = span <= _MOST_SPAN[itemsize] - bool(spec.gfx)  # AMD's would spill at the most
    each = 2 if lanes * models * size > at_once and holds_two else 1

    # A block fills a multiprocessor. A few models share one wave evenly, and many take several.
    warps, waves = ceil_div(size * lanes, spec.warp * each), 1 if models <= 8 else 4
    each_block = ceil_div(warps, max(waves * spec.multiprocessors // models, 1))
    turns = ceil_div(spec.warp * each_block, MOST_THREADS)
    block_warps = max(ceil_div(each_block, turns), _LEAST_THREADS // spec.warp)
    found = Plan(lanes, span, each, spec.warp * block_warps, ceil_div(warps, block_warps * turns))
    fits = rank <= _MOST_RANK and found.shared_memory(itemsize) <= spec.shared_memory
    return found if fits else None


@dataclass(frozen=True)
class BlockPlan:
    """For a rank that has no `Plan`."""

    rows: int  # of a thread block
    width: int  # components that it moves between two products
    depth: int  # components that it stages at a time
    threads: int = 128

    def shared_memory(self, itemsize: int) -> int:
        staged = self.depth * (self.width + self.rows)
        return itemsize * (max(staged, self.width * self.rows) + self.width * (self.width + 2))


def block_plan(shape: tuple[int, ...], itemsize: int, spec: DeviceSpec) -> BlockPlan:
    """Tall tiles multiply fastest, but short ones finish sooner while the GPU has room."""
    models, _, size = shape
    rows = next((n for n in (128, 64) if models * size >= 1.5 * n * spec.multiprocessors), 32)
    # A row's gradients, and the staged cells that are in flight, must fit a thread's registers.
    return BlockPlan(rows, width=256 // itemsize, depth=max(1024 // rows, 64 // itemsize))
