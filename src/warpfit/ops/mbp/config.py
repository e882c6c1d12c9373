"""How the kernel lays out a tile, and shares out an epoch."""

from dataclasses import dataclass
from typing import NamedTuple

from warpfit.ops.mbp.shape import Shape, bands, pitch
from warpfit.ops.tiling import BLOCK_OVERHEAD, WARP, ceil_div
from warpfit.runtime.device import DeviceSpec

_THREADS = 512  # of a multiprocessor, for the registers that each may take
_MOST_RESIDENT = 4
_GRADIENT_CELLS = 1 << 25  # of one network, in all its chunks
_CHUNKS_A_LANE = 16
_ALONE_FROM = 0.6  # networks for each multiprocessor


class TileLayout(NamedTuple):
    """The numbers of `Network` and of each `Layer` in tile.cuh."""

    network: tuple[int, ...]
    layers: list[tuple[int, ...]]
    tile_rows: int
    all_rows: int


def tile_layout(shape: Shape) -> TileLayout:
    features, used = shape.widths[0], 0

    def reserve(rows: int) -> int:
        nonlocal used
        start, used = used, used + 8 * bands(rows)
        return start

    def matrix(block: int, first_row: int) -> tuple[int, ...]:
        count = shape.blocks[block][0]
        return shape.starts[block], pitch(count), first_row, bands(count)

    inputs = space_inputs = reserve(features + 1)
    targets, tile_rows, layers = reserve(shape.widths[-1] + 1), used, list[tuple[int, ...]]()
    if shape.missing:
        inputs, space_inputs = reserve(features + 1), reserve(features + 1)
    for i, (width, selective) in enumerate(zip(shape.widths[1:], shape.selective, strict=True)):
        matrices = *matrix(2 * i, inputs), *matrix(2 * i + 1, space_inputs)
        places = (inputs := reserve(width + 1)), reserve(width), reserve(width * selective)
        layers.append((width, bands(width), selective, *places, *matrices))
    reserve(1)  # for a patch that overhangs
    sizes = features, targets, tile_rows, used, shape.size // 4
    selectors = shape.starts[-2] if shape.missing else -1
    return TileLayout((len(layers), shape.linear, *sizes, selectors), layers, tile_rows, used)


class Grid(NamedTuple):
    blocks: int
    threads: int
    alone: bool  # whether each network has one block


@dataclass(frozen=True)
class Plan:
    """It does not depend on the number of networks, since it fixes the order of every sum."""

    tile: int  # patterns
    shared_units: bool
    shared_weights: bool
    shared: int
    resident: int  # blocks on a multiprocessor
    chunk_tiles: int
    ways: int

    def chunks(self, patterns: int) -> int:
        return ceil_div(patterns, self.tile * self.chunk_tiles)

    def last_log_strips(self, patterns: int) -> int:
        """The last tile is cut to a power of two of strips of 16 patterns."""
        return ((patterns - 1) % self.tile // 16).bit_length()

    def grid(self, networks: int, chunks: int, spec: DeviceSpec) -> Grid:
        in_order = self.chunk_tiles == self.ways == 1 and self.shared_units
        alone = in_order and (chunks == 1 or networks >= spec.multiprocessors * _ALONE_FROM)
        items = networks if alone else networks * chunks
        crowd = min(self.resident, _power_of_two(ceil_div(items, spec.multiprocessors)))
        blocks = items if alone else min(items, crowd * spec.multiprocessors)
        return Grid(blocks, _THREADS // crowd, alone)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def record_bytes(shape: Shape) -> int:
    """Of `Job` in train.cu."""
    return ceil_div(168 + 56 * len(shape.selective), 32) * 32


def plan(shape: Shape, patterns: int, itemsize: int, spec: DeviceSpec) -> Plan:
    rows = tile_layout(shape).all_rows

    def bytes_for(tile: int, units: bool, weights: bool) -> int:
        return record_bytes(shape) + (units * rows * (tile + 4) + weights * shape.size) * itemsize

    choices = [(64, True, True), (32, True, True), (32, True, False), (32, False, False)]
    chosen = next((choice for choice in choices if bytes_for(*choice) <= spec.shared_memory), None)
    if chosen is None:
        raise ValueError(f"{len(shape.selective)} layers are too many for this GPU")
    (tile, shared_units, _), shared = chosen, bytes_for(*chosen)
    fitting = (spec.shared_memory + BLOCK_OVERHEAD) // (shared + BLOCK_OVERHEAD)
    resident = min(_power_of_two(fitting + 1) // 2, _MOST_RESIDENT) if shared_units else 1
    most_chunks = max(min(resident * spec.multiprocessors, _GRADIENT_CELLS // shape.size), 1)
    chunk_tiles = ceil_div(patterns, tile * most_chunks)
    ways = min(_power_of_two(ceil_div(patterns, tile * chunk_tiles * _CHUNKS_A_LANE)), WARP)
    return Plan(*chosen, shared, resident, chunk_tiles, ways)
