"""The bins of each pass: which rows go where, and what works on them there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from warpfit.ops.csr import Csr
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import DeviceSpec

MANY_PRODUCTS = 1 << 20  # rows are measured up to here, and are then heavy
FEW_PRODUCTS = 256  # and up to here their columns do not matter
MOST_BINS = 32
SCANNING_THREADS = 256
BINNING_THREADS = 1024
SCATTERING_THREADS = 256
TWIN_SHARE = 0.25  # of b's rows, from which the numeric pass joins them
ANY = 1 << 40
_STEPS = 64  # products a thread
_TWIN_LENGTH = 12  # the least mean length of b's rows
_ENTRY_COST = 8  # of finding a row of b, in products
_AMPLE_DENSE_BYTES = 1 << 30
_DENSE_ADDRESSES = 1 << 16  # among which atomics seldom wait for each other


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

    @property
    def limits(self) -> tuple[int, ...]:
        return self.entries, self.products, self.outputs, self.span, self.bitmap_bytes


@dataclass(frozen=True)
class Launch:
    threads: int
    resident: int  # blocks a multiprocessor, which limits their registers
    waves: int  # the most blocks, in waves; they loop over the rows
    bins: Sequence[Bin]

    @property
    def shared(self) -> int:
        return max(self.threads // b.team * b.memory for b in self.bins)


@dataclass(frozen=True)
class Pass:
    """A row goes to the first bin that suits it, counting through the launches."""

    launches: tuple[Launch, ...]
    word_bytes: int  # what a bitmap takes for 32 columns
    output_bytes: int  # and for each output

    @property
    def bins(self) -> list[Bin]:
        return [b for launch in self.launches for b in launch.bins]


def sorted_span(places: int) -> int:
    """The columns that a 31-bit key can tell apart, beside so many places."""
    return 2**31 // places - 1


@dataclass(frozen=True)
class _Accumulators:
    """Makes bins, knowing the layouts in the .cuh files. The symbolic pass has no `value` bytes."""

    value: int
    index: int
    warp: int
    selecting: bool = False

    def line(self, team: int) -> int:
        segment = ceil_div(2 * self.index + max(self.value, 4), 16) * 16
        return team * (segment + 4) if team > self.warp else (team + 2 * self.selecting) * segment

    def work(self, team: int) -> tuple[int, int]:
        """The entries and the products past which a row is worth a larger team."""
        # Columns alone come in vectors, so a small team gets through more.
        is_quick = not self.value and self.warp <= team <= 2 * self.warp
        # A row of many entries would keep the last block of a small product going alone.
        entries = 4 * team if team == 256 else ANY
        return entries, team * _STEPS * (2 if is_quick else 1)

    def merge(self, ways: int, products: int) -> Bin:
        memory = max(15 * self.value, 1)
        return Bin(f"Merge<{ways}>", 1, memory, entries=ways, products=products)

    def copy(self, team: int, products: int = ANY) -> Bin:
        return Bin(f"Copy<{team}>", team, self.line(team), entries=1, products=products)

    def sort(self, team: int, places: int) -> Bin:
        memory = places * (4 + self.value) + 4 * team + self.line(team)
        return Bin(
            f"Sort<{team},{places}>", team, memory, products=places, span=sorted_span(places)
        )

    def hash(self, team: int, slots: int) -> Bin:
        listed = 2 * slots if self.value else 0
        memory = slots * (4 + self.value) + max(self.line(team), listed)
        return Bin(f"Hash<{team},{slots}>", team, memory, *self.work(team), slots // 2)

    def bitmap(self, team: int, memory: int) -> Bin:
        room = (memory - self.line(team)) // 16 * 16
        return Bin(f"Bitmap<{team},{room},0>", team, memory, *self.work(team), bitmap_bytes=room)

    def windows(self, team: int, memory: int) -> Bin:
        room = (memory - self.line(team)) // 16 * 16
        # The numeric pass keeps a third of the room for sums.
        words = min(room // (12 if self.value else 4), (1 << 25) // team) // 4 * 4
        return Bin(f"Bitmap<{team},{room},{words}>", team, memory)

    def beside(self, table: Bin, memory: int) -> list[Bin]:
        """First a bitmap, which is faster where it fits. Its team needs whole warps."""
        return [self.bitmap(table.team, memory), table] if table.team >= self.warp else [table]

    def filling(self, team: int, memory: int) -> list[Bin]:
        """A bitmap, and the largest table in `memory` if there is room for one."""
        tables = [self.hash(team, team << shift) for shift in (5, 4, 3, 2, 1)]
        return [self.bitmap(team, memory), *[t for t in tables if t.memory <= memory][:1]]


def symbolic(index_bytes: int, spec: DeviceSpec) -> Pass:
    make = _Accumulators(0, index_bytes, spec.warp)
    short = [
        make.merge(5, 32),
        # These are a quarter full at most, since a warp waits for its longest probe.
        *(replace(make.hash(team, 32 * team), outputs=8 * team) for team in (8, 16)),
    ]
    for team in (32, 64, 128, 256):  # four blocks of these leave a multiprocessor some cache
        short += make.beside(make.hash(team, 32 * team), 184 * team)
    memory = min(spec.shared_memory - 256, (128 << 10) + make.line(1024))
    long = [*make.filling(1024, memory), make.windows(1024, memory)]
    return Pass((Launch(256, 4, 4, short), Launch(1024, 1, 1, long)), 4, 0)


def numeric(value_bytes: int, index_bytes: int, spec: DeviceSpec, selecting: bool = False) -> Pass:
    make = _Accumulators(value_bytes, index_bytes, spec.warp, selecting)
    short = [
        make.merge(5, 32),
        make.copy(spec.warp, 1024),
        make.copy(256),
        make.sort(4, 32),
        make.sort(8, 64),
        make.hash(16, 128),
        make.sort(16, 128),
        make.sort(32, 256),
    ]
    for team in (32, 64, 128, 256):
        table = make.hash(team, 8 * team)
        short += make.beside(table, table.memory)
    if selecting:  # it takes whole warps, and a row's sums in a list or a table
        short = [b for b in short if b.team >= spec.warp and not b.accumulator.startswith("Sort")]
    memory = (spec.shared_memory - 256) // 32 * 32
    long = [
        *make.filling(512, memory // 2),
        *make.filling(1024, memory),
        make.windows(1024, memory),
    ]
    resident = 4 if value_bytes + index_bytes <= 12 else 3 if value_bytes < 16 else 2
    launches = Launch(256, resident, 8, short), Launch(1024, 1, 8, long)
    return Pass(launches, 8, value_bytes + (0 if selecting else 4))


def twin_words(rows: int, b_rows: int, b_entries: int) -> int:
    """A bit for each row of b, if those are long enough to gain, within two bytes a row of a."""
    return ceil_div(b_rows, 32) if b_entries >= _TWIN_LENGTH * b_rows and b_rows <= 16 * rows else 0


def scanning_blocks(size: int, spec: DeviceSpec) -> int:
    return min(ceil_div(size, 4 * SCANNING_THREADS), 8 * spec.multiprocessors)


def rows_per_block(rows: int, mean_entries: float, spec: DeviceSpec) -> int:
    """For measuring: a few entries a thread, and several blocks for every multiprocessor."""
    by_entries = int(8 * SCANNING_THREADS / mean_entries)
    return max(min(SCANNING_THREADS, by_entries, ceil_div(rows, 4 * spec.multiprocessors)), 1)


def measuring_blocks(rows: int, per_block: int) -> int:
    """measure.cu gives entries at most a fifth of the cost that it shares out."""
    return ceil_div(rows + rows // 4 + 1, per_block)


def rows_per_stretch(rows: int, spec: DeviceSpec) -> int:
    """For binning: as many stretches as the GPU runs at once, and no more than a block can sum."""
    stretches = min(2 * spec.multiprocessors, BINNING_THREADS)
    return BINNING_THREADS * ceil_div(rows, BINNING_THREADS * stretches)


def scattering_blocks(entries: int, spec: DeviceSpec) -> tuple[int, int]:
    """The groups of a's entries, and the blocks that share each group's products."""
    groups = ceil_div(entries, SCATTERING_THREADS)
    return groups, ceil_div(8 * spec.multiprocessors, groups)


def _most_dense_cells(value_bytes: int, budget: int | None) -> int:
    room = _AMPLE_DENSE_BYTES if budget is None else min(budget - 8192, _AMPLE_DENSE_BYTES)
    return max(room, 0) // (2 * value_bytes + 17)  # a sum and a flag, and their sparse copy


def most_dense_rows(width: int, value_bytes: int, budget: int | None, spec: DeviceSpec) -> int:
    """That may be summed as dense rows. Any more have a block each, and that fills the GPU."""
    return min(_most_dense_cells(value_bytes, budget) // width, spec.multiprocessors)


def dense_copies(cells: int, value_bytes: int, budget: int | None) -> int:
    return max(min(_most_dense_cells(value_bytes, budget), _DENSE_ADDRESSES) // cells, 1)


def has_few_heavy_rows(a: Csr, b: Csr, budget: int | None, spec: DeviceSpec) -> bool:
    """Whether the sizes alone show that dense rows are the quicker way."""
    if (rows := a.shape[0]) > spec.multiprocessors:
        return False
    work = a.columns.numel() / rows * (_ENTRY_COST + b.columns.numel() / b.shape[0])
    is_heavy = work >= max(MANY_PRODUCTS / 16, b.shape[1] / 64)
    return is_heavy and rows <= most_dense_rows(b.shape[1], a.values.itemsize, budget, spec)
