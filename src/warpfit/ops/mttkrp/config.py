"""Choose the passes over the tensor that serve a schedule of MTTKRPs most cheaply.

A pass contracts a run of neighbouring modes. Its result serves every mode that comes up before
one of the run does, across the end of a sweep too. So a third-order tensor is read three times
in two sweeps, and a fourth-order one four times in three.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, combinations, takewhile
from operator import mul

from warpfit.ops.tiling import around, ceil_div

# Costs count elements moved. A launch takes about as long as moving this many.
_LAUNCH = 1 << 20
# With more columns than this, a pass waits for arithmetic and not for memory.
_FREE_COLUMNS = 64
# Shorter contiguous runs waste part of each tile or cache line.
_FULL_RUN = 16


@dataclass(frozen=True)
class Pass:
    first: int  # the modes `first` to `stop - 1` are contracted
    stop: int
    serves: tuple[int, ...]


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


@lru_cache(maxsize=1024)
def plan(shape: tuple[int, ...], columns: int, schedule: tuple[int, ...]) -> tuple[Pass, ...]:
    # cheapest[n] is the cost of serving the last n entries of the schedule, and its passes.
    cheapest: list[tuple[float, tuple[Pass, ...]]] = [(0.0, ())]
    for count in range(1, len(schedule) + 1):
        options = []
        for first, stop in combinations(range(len(shape) + 1), 2):
            kept = {*range(first), *range(stop, len(shape))}
            if serves := tuple(takewhile(kept.__contains__, schedule[-count:])):
                candidate = Pass(first, stop, serves)
                cost, later = cheapest[count - len(serves)]
                options.append((cost + _cost(shape, columns, candidate), (candidate, *later)))
        cheapest.append(min(options, key=lambda option: option[0]))
    return cheapest[-1][1]


def suits_cublas(shape: tuple[int, ...], itemsize: int, axis: int) -> bool:
    """It is the faster for a float64 matrix, except along the rows of a large one."""
    return len(shape) == 2 and itemsize == 8 and (axis == 0 or shape[0] * shape[1] <= 1 << 27)


def workspace(shape: tuple[int, ...], columns: int, schedule: tuple[int, ...]) -> int:
    """An upper estimate of the elements that are alive at once."""

    def elements(one_pass: Pass) -> int:
        _, depth, _ = around(shape, one_pass.first, one_pass.stop)
        kept = sorted(shape[: one_pass.first] + shape[one_pass.stop :], reverse=True)
        # The longest branch drops the shortest modes first. One more partial may be in use.
        branch = [columns * size for size in accumulate(kept, mul)]
        return sum(branch) + branch[0] + 3 * max(columns, _FULL_RUN) * depth

    return max(map(elements, plan(shape, columns, schedule)))
