"""The bins of each pass: which rows go where, and what works on them there."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from warpfit.runtime.device import Card

MANY_PRODUCTS = 1 << 20  # rows are measured up to here
MOST_BINS = 32
ANY = 1 << 40
_STEPS = 256  # products a thread, past which a row is worth a larger team
_STATIC_SHARED = 1024 + 256  # for each block: the driver's, and the kernel's own


class Refinements(NamedTuple):
    """The four of Guo et al. The benchmark turns each off to show what it gains."""

    adaptive_lanes: bool = True
    local_counters: bool = True
    cheap_numeric: bool = True
    fine_bins: bool = True


@dataclass(frozen=True)
class Bin:
    accumulator: str  # its C++ type
    team: int  # threads a row
    memory: int  # shared bytes a row
    # The most that a row may have. In the symbolic pass, outputs are an upper bound.
    entries: int = ANY
    products: int = ANY
    outputs: int = ANY
    span: int = ANY  # from its first column to its last
    bitmap_bytes: int = ANY


@dataclass(frozen=True)
class Launch:
    threads: int
    resident: int  # blocks a multiprocessor, which limits their registers
    bins: tuple[Bin, ...]

    @property
    def shared(self) -> int:
        return max(self.threads // b.team * b.memory for b in self.bins)


@dataclass(frozen=True, eq=False)
class Pass:
    """A row goes to the first bin that suits it, counting through the launches."""

    launches: tuple[Launch, ...]
    word_bytes: int  # what a bitmap takes for 32 columns
    output_bytes: int  # and for each output

    @property
    def bins(self) -> list[Bin]:
        return [b for launch in self.launches for b in launch.bins]


@dataclass(frozen=True)
class _Accumulators:
    """Makes bins, knowing the layouts in the .cuh files. The symbolic pass has no `value` bytes."""

    value: int
    index: int

    def line(self, team: int) -> int:
        unit = 16 if self.value else 8
        segment = -(-(2 * self.index + self.value) // unit) * unit
        return team * (segment + (4 if team > 32 else 0))

    def merge(self, ways: int, products: int) -> Bin:
        memory = 9 * self.value + 32 if self.value else 1
        return Bin(f"Merge<{ways}>", 1, memory, entries=ways, products=products)

    def copy(self, team: int, products: int = ANY) -> Bin:
        return Bin(f"Copy<{team}>", team, 1, entries=1, products=products)

    def sort(self, team: int, places: int) -> Bin:
        memory = places * (4 + self.value) + 4 * team + self.line(team)
        return Bin(f"Sort<{team},{places}>", team, memory, products=places, span=2**31 // places - 1)

    def hash(self, team: int, slots: int) -> Bin:
        listed = 2 * slots if self.value else 0
        memory = slots * (4 + self.value) + max(self.line(team), listed)
        return Bin(f"Hash<{team},{slots}>", team, memory, ANY, team * _STEPS, slots // 2)

    def bitmap(self, team: int, memory: int) -> Bin:
        room = (memory - self.line(team)) // 16 * 16
        return Bin(f"Bitmap<{team},{room},0>", team, memory, ANY, team * _STEPS, bitmap_bytes=room)

    def windows(self, team: int, memory: int) -> Bin:
        room = (memory - self.line(team)) // 16 * 16
        # The numeric pass keeps a third of the room for sums.
        words = min(room // (12 if self.value else 4), (1 << 25) // team) // 4 * 4
        return Bin(f"Bitmap<{team},{room},{words}>", team, memory)

    def pair(self, team: int, slots_each: int) -> tuple[Bin, Bin]:
        """A table, and before it a bitmap of its size, which is faster where it fits."""
        table = self.hash(team, team * slots_each)
        return self.bitmap(team, table.memory), table

    def filling(self, team: int, memory: int) -> tuple[Bin, Bin]:
        """The pair that makes the most of `memory`."""
        tables = (self.hash(team, team << shift) for shift in (5, 4, 3, 2, 1))
        return self.bitmap(team, memory), next(t for t in tables if t.memory <= memory)


def _coarse(launch: Launch) -> Launch:
    """What is left without fine bins: a warp for each row, or a block."""
    bins = tuple(b for b in launch.bins if b.team in (32, launch.threads) and b.entries == ANY)
    return Launch(launch.threads, launch.resident, bins)


@cache
def symbolic(index_bytes: int, card: Card, fine_bins: bool) -> Pass:
    make = _Accumulators(0, index_bytes)
    short = (
        make.merge(5, 32),
        make.hash(8, 128),
        make.hash(16, 256),
        *(b for team in (32, 64, 128, 256) for b in make.pair(team, 32)),
    )
    memory = min(card.shared_memory - 256, (128 << 10) + make.line(1024))
    long = (*make.filling(1024, memory), make.windows(1024, memory))
    launches = (Launch(256, 5, short), Launch(1024, 1, long))
    return Pass(launches if fine_bins else tuple(map(_coarse, launches)), 4, 0)


@cache
def numeric(value_bytes: int, index_bytes: int, card: Card, fine_bins: bool) -> Pass:
    make = _Accumulators(value_bytes, index_bytes)
    short = (
        make.merge(5, 32),
        make.copy(32, 1024),
        make.copy(256),
        *(make.sort(team, 8 * team) for team in (4, 8, 16, 32)),
        make.hash(16, 128),
        *(b for team in (32, 64, 128, 256) for b in make.pair(team, 8)),
    )
    half = ((card.shared_memory + 1024) // 2 - _STATIC_SHARED) // 16 * 16
    whole = card.shared_memory - 256
    launches = (
        Launch(256, 4 if value_bytes + index_bytes <= 12 else 3 if value_bytes < 16 else 2, short),
        Launch(512, 2, make.filling(512, half)),
        Launch(1024, 1, (*make.filling(1024, whole), make.windows(1024, whole))),
    )
    return Pass(launches if fine_bins else tuple(map(_coarse, launches)), 8, value_bytes + 4)


def rows_per_block(rows: int, entries: int, threads: int, card: Card) -> int:
    """For measuring: a few entries a thread, and blocks for every multiprocessor."""
    by_entries = 8 * threads * rows // max(entries, 1)
    return max(min(threads, by_entries, rows // (16 * card.multiprocessors)), 1)
