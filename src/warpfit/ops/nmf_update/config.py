from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import Card

_MOST_RANK = 128
_MOST_HELD = 112  # bytes of the factor that a thread holds; it needs five times that in registers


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
        return normal + itemsize * (self.rows * 4 * (self.padded // 4 | 1) + 3 * self.padded)


@lru_cache(maxsize=1024)
def plan(shape: tuple[int, ...], itemsize: int, card: Card) -> Plan | None:
    """None if the normal matrix is too large for a block."""
    models, rank, size = shape
    many = models * size >= 64 * card.multiprocessors
    # With many rows, few lanes waste least on shuffles. With few, many lanes finish soonest.
    most_span = _MOST_HELD // (2 * itemsize) if many else 4
    lanes = next((n for n in (1, 2, 4, 8) if rank <= n * most_span), 16)
    span = ceil_div(rank, lanes)
    each, threads = (2 if many and 2 * span * itemsize <= _MOST_HELD else 1), 128
    tiles = ceil_div(size * lanes, threads * each)
    turns = ceil_div(tiles, max(6 * card.multiprocessors // models, 1))
    found = Plan(lanes, span, each, threads, ceil_div(tiles, turns))
    fits = rank <= _MOST_RANK and found.shared_memory(itemsize) <= card.shared_memory
    return found if fits else None
