"""How the kernels share out a training step."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from warpfit.ops.tiling import WARP, ceil_div
from warpfit.runtime.device import DeviceSpec

THREADS = 256
WARPS = THREADS // WARP
LOAD_COLUMNS = 256
WIDEST_SOFTMAX = 32  # a wider one has a phase of its own, rather than a few large tiles
SPARSE_COLUMNS = 4 * WARP  # the most of a tile whose left factor is sparse
RECORD_BYTES = 8 << 10  # of shared memory, kept for the passes

# The cost model, in cycles of a multiprocessor.
_WAIT = 2000  # for all blocks, after a phase
_TRIP = 1200  # to memory and back, with the work around it
_STAGE = 100
_BYTES_A_CYCLE = 40
_TERMS_A_CYCLE = 340
_CELLS_A_CYCLE = 40  # read from shared memory and split into parts
_LONGEST_ROW = 3  # of a sparse tile, over the mean
_LAUNCH = 1e8  # a longer one would hold up Ctrl-C and a display

_SPARSE_ROWS_A_LAUNCH = 1 << 23  # each has a pointer

_QUADS_A_BLOCK = 2 * THREADS  # online, fewer do not repay the mail


class Tiling(NamedTuple):
    rows: int
    columns: int
    patch_rows: int  # a warp's
    patch_columns: int
    depth_bytes: int  # of a stage

    @property
    def patches(self) -> int:
        return self.rows // self.patch_rows * self.columns // self.patch_columns

    def by_groups(self, itemsize: int, spec: DeviceSpec) -> bool:
        return spec.capability == 90 and itemsize == 4 and self.rows >= 64

    def fits(self, itemsize: int, scratch: int) -> bool:
        depth = self.depth_bytes // itemsize
        stage = sum(max(n * (depth + 8), depth * (n + 4)) for n in (self.rows, self.columns))
        sums = WARPS // self.patches * self.rows * (self.columns + 8)
        return max(2 * stage, sums) * itemsize <= scratch


TILINGS = (
    Tiling(16, 16, 16, 16, 512),
    Tiling(32, 16, 32, 16, 512),
    Tiling(32, 32, 32, 32, 512),
    Tiling(64, 64, 32, 32, 256),
    Tiling(128, 128, 64, 32, 128),
)


def scratch_bytes(spec: DeviceSpec) -> int:
    return spec.shared_memory - RECORD_BYTES


def tilings(itemsize: int, spec: DeviceSpec) -> list[Tiling]:
    return [tiling for tiling in TILINGS if tiling.fits(itemsize, scratch_bytes(spec))]


class Job(NamedTuple):
    """A pass as the planner sees it. It has no depth unless it is a product."""

    rows: int
    columns: int
    depth: int = 0
    touches: int = 1  # reads and writes for each cell of the output
    whole_rows: bool = False  # whether a tile must span them
    entries: int = 0  # of a sparse left factor


class SparseTiling(NamedTuple):
    rows: int
    log_columns: int
    parts: int  # 1 if warps share out its rows, or WARPS if they share out its entries


def gathers(itemsize: int) -> int:
    """A warp's rows of the right factor in flight, which take 64 registers."""
    return 64 // itemsize


class Share(NamedTuple):
    """A pass's tiles go to the blocks in turn."""

    tiling: int | SparseTiling
    tiles: int
    row_tiles: int
    first_block: int


@dataclass(frozen=True)
class Plan:
    shares: tuple[tuple[Share, ...], ...]
    blocks: int
    steps_a_launch: int


def _tile_cycles(job: Job, tiling: Tiling, itemsize: int) -> float:
    rows, columns = min(job.rows, tiling.rows), min(job.columns, tiling.columns)
    stages = ceil_div(job.depth * itemsize, tiling.depth_bytes)
    depth = stages * tiling.depth_bytes // itemsize
    loading = (rows + columns) * job.depth * itemsize / _BYTES_A_CYCLE
    multiplying = tiling.rows * tiling.columns * depth / _TERMS_A_CYCLE
    splitting = tiling.patches * (tiling.patch_rows + tiling.patch_columns) * depth / _CELLS_A_CYCLE
    finishing = rows * columns * job.touches * itemsize / _BYTES_A_CYCLE
    return _TRIP + _STAGE * stages + max(loading, multiplying + splitting) + finishing


def _sparse_tilings(job: Job, itemsize: int, spec: DeviceSpec) -> list[SparseTiling]:
    log_columns = (min(max(job.columns, 4), SPARSE_COLUMNS) - 1).bit_length()
    columns = 1 << log_columns
    return [
        SparseTiling(rows, log_columns, parts)
        for parts in (1, WARPS)
        for rows in (1 << power for power in range(12))
        # A softmax needs four cells for every lane of a warp.
        if rows * columns >= 4 * WARP
        and rows * parts >= WARPS
        and parts * rows * (columns + 8) * itemsize <= scratch_bytes(spec)
    ]


def _sparse_tile_cycles(job: Job, tiling: SparseTiling, itemsize: int) -> float:
    rows, columns = min(job.rows, tiling.rows), min(job.columns, 1 << tiling.log_columns)
    entries = job.entries / job.rows * (rows / WARPS + (tiling.parts == 1) * _LONGEST_ROW)
    quads = ceil_div(tiling.rows << tiling.log_columns, 4 * THREADS)  # for each thread
    finishing = rows * columns * job.touches * itemsize / _BYTES_A_CYCLE
    trips = 3 + entries / gathers(itemsize) + quads / 4
    return _TRIP * trips + _STAGE * quads * tiling.parts + finishing


def _options(job: Job, itemsize: int, spec: DeviceSpec) -> list[tuple[Share, float]]:
    """Each way to cut the job, with the cycles for a tile."""

    def share(tiling: int | SparseTiling, rows: int, columns: int) -> Share:
        row_tiles = ceil_div(job.rows, rows)
        tiles = row_tiles * (1 if job.whole_rows else ceil_div(job.columns, columns))
        return Share(tiling, tiles, row_tiles, 0)

    if not job.depth:
        return [(share(0, WARPS, LOAD_COLUMNS), 2 * _TRIP)]
    if job.entries:
        return [
            (
                share(tiling, tiling.rows, 1 << tiling.log_columns),
                _sparse_tile_cycles(job, tiling, itemsize),
            )
            for tiling in _sparse_tilings(job, itemsize, spec)
        ]
    return [
        (share(number, tiling.rows, tiling.columns), _tile_cycles(job, tiling, itemsize))
        for number, tiling in enumerate(tilings(itemsize, spec))
        if tiling.columns >= job.columns or not job.whole_rows
    ]


def _dealt(options: tuple[tuple[Share, float], ...], blocks: int) -> tuple[float, list[Share]]:
    """The cycles of the busiest block, and the shares with their first blocks."""
    busy, first, shares = np.zeros(blocks), 0, []
    for share, cycles in options:
        rounds, rest = divmod(share.tiles, blocks)
        busy += cycles * (rounds + ((np.arange(blocks) - first) % blocks < rest))
        shares.append(share._replace(first_block=first))
        first = (first + rest) % blocks
    return float(busy.max()), shares


@lru_cache(maxsize=1024)
def _phase(jobs: tuple[Job, ...], itemsize: int, spec: DeviceSpec) -> tuple[float, list[Share]]:
    choices = product(*(_options(job, itemsize, spec) for job in jobs))
    return min(_dealt(options, spec.multiprocessors) for options in choices)


def plan(phases: list[tuple[Job, ...]], itemsize: int, spec: DeviceSpec) -> Plan:
    cycles, shares = zip(*(_phase(jobs, itemsize, spec) for jobs in phases), strict=True)
    most_tiles = max(sum(share.tiles for share in phase) for phase in shares)
    steps = int(_LAUNCH / spec.slowdown(itemsize) / (sum(cycles) + _WAIT * len(phases)))
    if sparse_rows := sum(job.rows for jobs in phases for job in jobs if job.entries):
        steps = min(steps, _SPARSE_ROWS_A_LAUNCH // sparse_rows)
    return Plan(tuple(map(tuple, shares)), min(most_tiles, spec.multiprocessors), max(steps, 1))


class OnlineLayer(NamedTuple):
    """See `Layer` in online.cu."""

    owned: int
    owners: int
    inputs: int
    deltas: int
    cells: int
    outputs_box: int
    parts_box: int


@dataclass(frozen=True)
class OnlinePlan:
    layers: tuple[OnlineLayer, ...]
    boxes: int
    vectors: tuple[int, ...]  # where the outputs, the next inputs and the targets lie
    blocks: int
    shared: int
    steps_a_launch: int


def online_plan(
    widths: list[int], moments: int, record_bytes: int, itemsize: int, spec: DeviceSpec
) -> OnlinePlan | None:
    """None if the network does not fit in shared memory."""
    pairs = list(pairwise(widths))
    quads = sum(units * ceil_div(inputs + 1, 4) for inputs, units in pairs)
    blocks = min(ceil_div(quads, _QUADS_A_BLOCK), spec.multiprocessors)
    used, boxes, layers = 0, 0, []

    def reserve(cells: int) -> int:
        nonlocal used
        start, used = used, used + ceil_div(cells, 4) * 4
        return start

    reserve(record_bytes // itemsize)
    for inputs, units in pairs:
        owned, pitch = ceil_div(units, blocks), ceil_div(inputs + 1, 4) * 4
        owners = ceil_div(units, owned)
        places = reserve(pitch), reserve(owned), reserve((1 + moments) * owned * pitch)
        layers.append(OnlineLayer(owned, owners, *places, boxes, boxes + units))
        boxes += units + (owners * inputs if len(layers) > 1 else 0)
    vectors = reserve(widths[-1]), reserve(widths[0]), reserve(2 * widths[-1])
    if used * itemsize > spec.shared_memory:
        return None
    blocks = max(layer.owners for layer in layers)
    steps = int(_LAUNCH / (4 * _TRIP * len(layers) + used / 4 * spec.slowdown(itemsize)))
    return OnlinePlan(tuple(layers), boxes, vectors, blocks, used * itemsize, steps)
