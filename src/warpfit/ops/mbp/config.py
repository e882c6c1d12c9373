"""How the kernel lays out a tile, and shares out an epoch."""

from dataclasses import dataclass
from typing import NamedTuple

from warpfit.ops.mbp.shape import Shape, fours
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import Card

_THREADS = 512  # of a multiprocessor, for the registers that each may take
_MOST_RESIDENT = 4
_BLOCK_OVERHEAD = 1024  # bytes of shared memory that the driver takes
_GRADIENT_CELLS = 1 << 25  # of one network, in all its chunks
_CHUNKS_A_LANE = 16


class Rooms(NamedTuple):
    """The numbers of `Network` and of each `Layer` in tile.cuh."""

    network: tuple[int, ...]
    layers: list[tuple[int, ...]]
    tile_groups: int
    all_groups: int


def rooms(shape: Shape) -> Rooms:
    features, used = shape.widths[0], 0

    def reserve(rows: int) -> int:
        nonlocal used
        start, used = used, used + fours(rows)
        return start

    inputs = space_inputs = reserve(features + 1)
    targets, tile_groups, layers = reserve(shape.widths[-1] + 1), used, list[tuple[int, ...]]()
    if shape.missing:
        inputs, space_inputs = reserve(features + 1), reserve(features + 1)
    for i, selective in enumerate(shape.selective):
        below, width = shape.widths[i : i + 2]
        weights = shape.starts[2 * i] // 4, shape.starts[2 * i + 1] // 4 if selective else -1
        places = inputs, (inputs := reserve(width + 1)), reserve(width), reserve(width * selective)
        layers.append((width, fours(width), fours(below + 1), *weights, *places))
    selectors = shape.starts[-2] // 4 if shape.missing else -1
    sizes = features, fours(features + 1), targets, tile_groups, used, shape.size // 4
    return Rooms(
        (len(layers), shape.linear, *sizes, selectors, space_inputs), layers, tile_groups, used
    )


@dataclass(frozen=True)
class Plan:
    """It does not depend on the number of networks, since it fixes the order of every sum."""

    tile: int  # patterns
    near: bool
    shared: int
    resident: int  # blocks on a multiprocessor
    chunk_tiles: int
    ways: int

    @property
    def group_cells(self) -> int:
        return 4 * self.tile + 4

    def chunks(self, patterns: int) -> int:
        return ceil_div(patterns, self.tile * self.chunk_tiles)

    def grid(self, items: int, card: Card) -> tuple[int, int]:
        """Blocks, and the threads of each."""
        crowd = min(self.resident, 1 << (ceil_div(items, card.multiprocessors) - 1).bit_length())
        return min(items, crowd * card.multiprocessors), _THREADS // crowd


def record_bytes(shape: Shape) -> int:
    """Of `Job` in train.cu."""
    return ceil_div(168 + 36 * len(shape.selective), 32) * 32


def plan(shape: Shape, patterns: int, itemsize: int, card: Card) -> Plan:
    def bytes_for(tile: int) -> int:
        return (
            record_bytes(shape) + (rooms(shape).all_groups * (4 * tile + 4) + shape.size) * itemsize
        )

    # Small tiles spread few patterns over the card. Large ones keep a block's threads busy.
    plenty = patterns >= 64 * _MOST_RESIDENT * card.multiprocessors
    fitting = [tile for tile in (64, 32, 16)[not plenty :] if bytes_for(tile) <= card.shared_memory]
    tile = fitting[0] if fitting else 32
    shared = bytes_for(tile) if fitting else record_bytes(shape)
    most = (card.shared_memory + _BLOCK_OVERHEAD) // (shared + _BLOCK_OVERHEAD) if fitting else 1
    resident = min(1 << most.bit_length() - 1, _MOST_RESIDENT)
    most_chunks = max(min(resident * card.multiprocessors, _GRADIENT_CELLS // shape.size), 1)
    chunk_tiles = ceil_div(patterns, tile * most_chunks)
    lanes = ceil_div(patterns, tile * chunk_tiles * _CHUNKS_A_LANE)
    return Plan(
        tile, bool(fitting), shared, resident, chunk_tiles, min(1 << (lanes - 1).bit_length(), 32)
    )
