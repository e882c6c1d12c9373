"""Choose the passes over the tensor that serve a schedule of MTTKRPs most cheaply.

A pass contracts a run of neighbouring modes. Its result serves every mode that comes up before
one of the run does, across the end of a sweep too. So a third-order tensor is read three times
in two sweeps, and a fourth-order one four times in three.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, combinations, takewhile
from operator import mul
from typing import NamedTuple

from warpfit.ops.tiling import around, ceil_div

# Costs count elements moved. A launch takes about as long as moving this many.
_LAUNCH = 1 << 20
# With more columns than this, a pass waits for arithmetic and not for memory.
_FREE_COLUMNS = 64
# Shorter contiguous runs waste part of each tile or cache line.
_FULL_RUN = 16
# How many times slower than in its memory slabs reach a GPU, and a CPU.
_BUS, _HOST_COPY = 64, 4


@dataclass(frozen=True)
class Pass:
    first: int  # the modes `first` to `stop - 1` are contracted
    stop: int
    serves: tuple[int, ...]

    def kept(self, order: int) -> list[int]:
        return [*range(self.first), *range(self.stop, order)]


class Slabs(NamedTuple):
    """How a tensor that is read in pieces is cut."""

    axis: int
    slices: int
    cross_bus: bool

    @property
    def slowdown(self) -> int:
        return _BUS if self.cross_bus else _HOST_COPY


def _cost(shape: tuple[int, ...], columns: int, candidate: Pass) -> float:
    before, depth, after = around(shape, candidate.first, candidate.stop)
    read = before * after * ceil_div(depth, _FULL_RUN) * _FULL_RUN
    read_cost = max(1, columns / _FREE_COLUMNS) * (2 if 1 < after < _FULL_RUN else 1)
    partial_trips = 1 + min(len(candidate.serves), 2)
    launches = 1 + candidate.stop - candidate.first
    return (
        read * read_cost
        + columns * (4 * depth + partial_trips * before * after)
        + launches * _LAUNCH
    )


def _candidates(order: int, due: tuple[int, ...]) -> Iterator[Pass]:
    for first, stop in combinations(range(order + 1), 2):
        kept = Pass(first, stop, ()).kept(order)
        if serves := tuple(takewhile(kept.__contains__, due)):
            yield Pass(first, stop, serves)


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
    return math.prod(sizes[one_pass.first : one_pass.stop])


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
        _, depth, _ = around(shape, one_pass.first, one_pass.stop)
        return _branch(shape, columns, one_pass) + 3 * max(columns, _FULL_RUN) * depth

    return max(map(elements, plan(shape, columns, schedule)))
