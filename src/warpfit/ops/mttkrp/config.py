"""Choose the passes over the tensor that serve a schedule of MTTKRPs most cheaply.

A pass contracts a run of neighbouring modes, or all the modes around one. Its result serves every
mode that comes up before a contracted one does, across the end of a sweep too. So a third-order
tensor is read three times in two sweeps, and a fourth-order one four times in three.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, combinations, product, takewhile
from operator import mul
from typing import NamedTuple

from warpfit.ops.tiling import ceil_div

# Costs count elements moved. A launch takes about as long as moving this many.
_LAUNCH = 1 << 20
# With more columns than this, a pass waits for arithmetic and not for memory.
_FREE_COLUMNS = 64
# Shorter contiguous runs waste part of each tile or cache line.
_FULL_RUN = 16
# The cost of a read in which each sum takes its cells from several runs.
_AROUND = 1.25
# How many times slower than in its memory slabs reach a GPU, and a CPU.
_BUS, _HOST_COPY = 64, 4


@dataclass(frozen=True)
class Pass:
    first: int  # the modes `first` to `stop - 1` are contracted
    stop: int
    serves: tuple[int, ...]
    around: bool = False  # or those are kept, and all the others contracted

    def kept(self, order: int) -> list[int]:
        return [mode for mode in range(order) if (self.first <= mode < self.stop) == self.around]

    def depth(self, shape: Sequence[int]) -> int:
        """The cells in each of its sums."""
        return math.prod(shape) // math.prod(shape[mode] for mode in self.kept(len(shape)))


class Slabs(NamedTuple):
    """How a tensor that is read in pieces is cut."""

    axis: int
    slices: int
    cross_bus: bool

    @property
    def slowdown(self) -> int:
        return _BUS if self.cross_bus else _HOST_COPY


def _cost(shape: tuple[int, ...], columns: int, candidate: Pass) -> float:
    depth, after = candidate.depth(shape), math.prod(shape[candidate.stop :])
    rows = math.prod(shape) // depth
    read = rows * ceil_div(depth, _FULL_RUN) * _FULL_RUN
    read_cost = max(1, columns / _FREE_COLUMNS)
    if candidate.around:
        read_cost *= _AROUND * max(math.sqrt(_FULL_RUN / after), 1)
    elif 1 < after < _FULL_RUN:
        read_cost *= 2
    partial_trips = 1 + min(len(candidate.serves), 2)
    launches = 1 + len(shape) - len(candidate.kept(len(shape)))
    return read * read_cost + columns * (4 * depth + partial_trips * rows) + launches * _LAUNCH


def _candidates(order: int, due: tuple[int, ...]) -> Iterator[Pass]:
    for is_around, (first, stop) in product((False, True), combinations(range(order + 1), 2)):
        one_pass = Pass(first, stop, (), is_around)
        serves = tuple(takewhile(one_pass.kept(order).__contains__, due))
        if serves and not (is_around and (first == 0 or stop == order)):
            yield replace(one_pass, serves=serves)


def _cheapest(
    schedule: tuple[int, ...],
    candidates: Callable[[tuple[int, ...]], Iterator[Pass]],
    cost: Callable[[Pass], float],
) -> tuple[Pass, ...]:
    # cheapest[n] is the cost of serving the last n entries of the schedule, and its passes.
    cheapest: list[tuple[float, tuple[Pass, ...]]] = [(0.0, ())]
    for count in range(1, len(schedule) + 1):
        options = []
        for candidate in candidates(schedule[-count:]):
            rest, later = cheapest[count - len(candidate.serves)]
            options.append((rest + cost(candidate), (candidate, *later)))
        cheapest.append(min(options, key=lambda option: option[0]))
    return cheapest[-1][1]


@lru_cache(maxsize=1024)
def plan(shape: tuple[int, ...], columns: int, schedule: tuple[int, ...]) -> tuple[Pass, ...]:
    return _cheapest(schedule, partial(_candidates, len(shape)), partial(_cost, shape, columns))


def _depth_in_slab(shape: tuple[int, ...], slabs: Slabs, one_pass: Pass) -> int:
    sizes = [slabs.slices if axis == slabs.axis else size for axis, size in enumerate(shape)]
    return one_pass.depth(sizes)


def held_in_slabs(shape: tuple[int, ...], columns: int, slabs: Slabs, one_pass: Pass) -> int:
    """The elements of a pass whose partial result is built up slab by slab."""
    depth = _depth_in_slab(shape, slabs, one_pass)
    return _branch(shape, columns, one_pass) + 3 * max(min(columns, depth), _FULL_RUN) * depth


@lru_cache(maxsize=1024)
def plan_in_slabs(
    shape: tuple[int, ...], columns: int, slabs: Slabs, schedule: tuple[int, ...], most: int
) -> tuple[Pass, ...]:
    """A pass that serves one mode holds nothing, and the others hold at `most` so many elements."""

    def candidates(due: tuple[int, ...]) -> Iterator[Pass]:
        yield Pass(0, 0, due[:1])
        for one_pass in _candidates(len(shape), due):
            if one_pass.serves[1:] and held_in_slabs(shape, columns, slabs, one_pass) <= most:
                yield one_pass

    def cost(one_pass: Pass) -> float:
        """In reads of the tensor. Each slab's product is written, read and added."""
        trips = 4 * columns / _depth_in_slab(shape, slabs, one_pass) if one_pass.serves[1:] else 0
        return slabs.slowdown + trips

    return _cheapest(schedule, candidates, cost)


def suits_cublas(shape: tuple[int, ...], itemsize: int, axis: int) -> bool:
    """It is the faster for a float64 matrix, except along the rows of a large one."""
    return len(shape) == 2 and itemsize == 8 and (axis == 0 or shape[0] * shape[1] <= 1 << 27)


def _branch(shape: tuple[int, ...], columns: int, one_pass: Pass) -> int:
    """The longest branch drops the shortest modes first. One more partial may be in use."""
    kept = sorted((shape[mode] for mode in one_pass.kept(len(shape))), reverse=True)
    return columns * (sum(accumulate(kept, mul)) + kept[0])


def workspace(shape: tuple[int, ...], columns: int, schedule: tuple[int, ...]) -> int:
    """An upper estimate of the elements that are alive at once."""

    def elements(one_pass: Pass) -> int:
        depth = one_pass.depth(shape)
        return _branch(shape, columns, one_pass) + 3 * max(columns, _FULL_RUN) * depth

    return max(map(elements, plan(shape, columns, schedule)))
