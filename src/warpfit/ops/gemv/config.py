from dataclasses import dataclass, replace

from warpfit.ops.layout import Layout, Lines, lines_of
from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.device import Card

_POWERS_OF_TWO = [2**i for i in range(11)]
_CACHED_BYTES = 16 << 20  # a matrix this small is bound by latency, not by bandwidth
_LONGEST_SHARE = 256 << 10  # bytes; a block reads this in about the time of a second launch


@dataclass(frozen=True)
class Plan:
    capability: int
    lines: Lines
    vector: int
    threads: int
    lanes: int  # threads that share a line
    unroll: int  # loads of one sum that a thread has in flight
    rows: int  # lines that a thread sums at once, if lines are rows
    splits: int  # blocks that share a sum; a second launch adds their parts

    @property
    def blocks(self) -> int:
        if self.lines.are_rows:
            return ceil_div(self.lines.number, self.threads // self.lanes * self.rows)
        return ceil_div(self.lines.length, self.lanes * self.vector)


def _power_of_two(wanted: float, least: int, most: int) -> int:
    return smallest_tile(int(wanted), [p for p in _POWERS_OF_TWO if least <= p <= most])


def _along_rows(lines: Lines, vector: int, itemsize: int, card: Card) -> Plan:
    """Each thread should make about four loads of 16 bytes."""
    unroll = 16 // (vector * itemsize)
    loads = ceil_div(lines.length * itemsize, 16)
    lanes = _power_of_two(max(loads / 5, min(loads, 8)), 1, 256)
    threads = max(lanes, 128)
    large = lines.number * lines.length * itemsize > _CACHED_BYTES
    plan = Plan(card.capability, lines, vector, threads, lanes, unroll, 1, 1)
    if large and loads <= 2 * lanes:
        return replace(plan, rows=4)
    if plan.blocks >= 4 * card.multiprocessors or 16 * loads <= _LONGEST_SHARE // 4:
        return plan
    # Few, long rows: several at once share their loads of x, and blocks share the sums.
    plan = replace(plan, rows=4 if lines.number >= 16 else 1)
    return replace(plan, splits=min(ceil_div(4 * card.multiprocessors, plan.blocks), loads // 1024))


def _across_columns(lines: Lines, vector: int, itemsize: int, card: Card) -> Plan:
    """Narrow strips give every multiprocessor a block with no second launch, if they can."""
    vectors, size = lines.length // vector, lines.number * lines.length * itemsize
    blocks = card.multiprocessors // (1 if size > _CACHED_BYTES else 2)
    widest = 512 // (vector * itemsize)
    lanes = _power_of_two(ceil_div(vectors, blocks), 1, widest)
    strip = lanes * vector * itemsize
    if strip >= 128 or strip * lines.number <= _LONGEST_SHARE:
        threads = _power_of_two(lines.number * lanes / 8, 256, 1024)
        unroll = 8 if lines.number * lanes > 4 * threads else 4
        return Plan(card.capability, lines, vector, threads, lanes, unroll, 1, 1)
    plan = Plan(card.capability, lines, vector, 512, _power_of_two(vectors, 1, widest), 8, 1, 1)
    splits = min(2 * card.multiprocessors, 8 * size // _LONGEST_SHARE) // plan.blocks
    return replace(plan, splits=max(splits, 1))


def plan(a: Layout, itemsize: int, address_bits: int, card: Card) -> Plan:
    lines = lines_of(a)
    choose = _along_rows if lines.are_rows else _across_columns
    return choose(lines, lines.vector(itemsize, address_bits), itemsize, card)


def plan_second_stage(first: Plan, outputs: int) -> Plan:
    """The parts are the columns of a small matrix, to be multiplied by ones."""
    parts = Lines(first.splits, outputs, outputs, 1, are_rows=False)
    return Plan(first.capability, parts, vector=1, threads=256, lanes=8, unroll=8, rows=1, splits=1)
