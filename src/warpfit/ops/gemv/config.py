from dataclasses import dataclass, replace

from warpfit.ops.layout import Layout, Lines, lines_of
from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.device import DeviceSpec

_POWERS_OF_TWO = [2**i for i in range(11)]
_CACHED_BYTES = 16 << 20  # a matrix this small is bound by latency, not by bandwidth
_LONGEST_SHARE = 256 << 10  # bytes; a block reads this in about the time of a second launch


@dataclass(frozen=True)
class Plan:
    spec: DeviceSpec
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


def _along_rows(lines: Lines, vector: int, itemsize: int, spec: DeviceSpec) -> Plan:
    """Each thread should make about four loads of 16 bytes."""
    loads, narrow = ceil_div(lines.length * itemsize, 16), vector * itemsize < 16
    few = lines.number < 4 * spec.multiprocessors
    lanes = _power_of_two(max(loads / 5, min(loads, 8)), 1, 512 if few else 256)
    unroll = 4 if narrow else 2 if loads >= 100 else 1
    plan = Plan(spec, lines, vector, max(lanes, 128), lanes, unroll, rows=1, splits=1)
    if lines.number * lines.length * itemsize <= _CACHED_BYTES and 16 * loads <= _LONGEST_SHARE:
        return plan
    # Several rows at once keep more loads in flight, and share those of x.
    if not few:
        return replace(plan, rows=4 if loads <= 2 * lanes else 2 if narrow else 1)
    plan = replace(plan, rows=4 if lines.number >= 16 else 1)
    splits = min(2 * spec.multiprocessors // plan.blocks, loads // (2 * lanes))
    return replace(plan, splits=max(splits, 1))


def _across_columns(lines: Lines, vector: int, itemsize: int, spec: DeviceSpec) -> Plan:
    """A block takes a strip of the lines, from the first to the last if that fills the GPU."""
    width, vectors = vector * itemsize, lines.length // vector
    size, narrow = lines.number * lines.length * itemsize, width < 16
    deep = 64 // width  # loads in flight that make 64 bytes

    def strips(threads: int, lanes: int, unroll: int) -> Plan:
        return Plan(spec, lines, vector, threads, lanes, unroll, rows=1, splits=1)

    # Long lines have strips enough, and each thread sums at least four of them. Narrow loads
    # mean unaligned lines, which waste memory traffic at every edge of a strip.
    groups = 1 if narrow else _power_of_two(lines.number / 4, 1, 8)
    plan = strips(256, 256 // groups, min(deep, ceil_div(lines.number, groups)))
    if plan.blocks >= 4 * spec.multiprocessors:
        return plan

    # One block for each multiprocessor, or for half of them where only latency counts.
    cached = size <= _CACHED_BYTES
    blocks = spec.multiprocessors // (2 if 4 * size <= _CACHED_BYTES else 1)
    lanes = _power_of_two(ceil_div(vectors, blocks), 1, 256)
    threads = _power_of_two(lines.number * lanes / 8, 256, 1024)
    plan = strips(threads, lanes, 8 if lines.number * lanes > 4 * threads else 4)
    if cached and max(lanes * width, 32) * lines.number <= _LONGEST_SHARE:
        return plan
    if not narrow and 8 <= lanes <= 32 and plan.blocks >= 0.7 * spec.multiprocessors:
        return plan

    # Otherwise blocks share the sums, two to a multiprocessor.
    plan = strips(1024 if narrow else 512, _power_of_two(vectors, 1, 256 if narrow else 32), deep)
    blocks = min(2 * spec.multiprocessors, 8 * size // _LONGEST_SHARE)
    blocks *= 1 if 4 * plan.blocks <= blocks else 3  # more waves even out a poor fit
    return replace(plan, splits=max(min(blocks // plan.blocks, lines.number // 32), 1))


def plan(a: Layout, itemsize: int, address_bits: int, spec: DeviceSpec) -> Plan:
    lines = lines_of(a)
    choose = _along_rows if lines.are_rows else _across_columns
    return choose(lines, lines.vector(itemsize, address_bits), itemsize, spec)


def plan_second_stage(first: Plan, outputs: int) -> Plan:
    """The parts are the columns of a small matrix, to be multiplied by ones."""
    parts = Lines(first.splits, outputs, outputs, 1, are_rows=False)
    return Plan(first.spec, parts, vector=1, threads=256, lanes=8, unroll=8, rows=1, splits=1)
