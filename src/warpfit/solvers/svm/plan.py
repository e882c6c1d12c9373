"""How an SVM's fit spends its memory."""

from typing import NamedTuple

import numpy as np

from warpfit.ops.distances import has_loops
from warpfit.ops.smo.duals import LARGEST_SET
from warpfit.ops.tiling import MOST_GRID_ROWS
from warpfit.runtime.memory import require, room
from warpfit.solvers.svm.matrix import Computed, KernelMatrix

COPIES = 4  # of the data: as placed, sorted, in its frame, and in parts or by feature
_CPU_SET = 256  # unless a problem's whole matrix is small
_VARIABLE_BYTES = 96  # the duals, and the choice of a working set
_GROUP_BYTES = 1 << 30
_MOST_PROBLEMS = MOST_GRID_ROWS
# A kernel value of few features is as quick to compute as to read, so the cache grows with them.
_CACHE_TO_DATA = 32
_LEAST_CACHE = 1 << 30
_SPARSE_CPU_CACHE = 1 << 29
_LEAST_ROWS = 16
_GPU_ROUNDS, _CPU_ROUNDS = 16, 4  # whose sets' matrices are weighed against the whole one
_FUNCTION_COST = 16  # of a cell, beside its features, in multiplications
_SMALL_MATRIX, _OPENING_WORK = 1 << 27, 1 << 24  # the same
_MOST_OPENING_ROWS = 64


class Settings(NamedTuple):
    tol: float
    most_steps: int
    cache_bytes: int | None
    budget: int | None
    progress: bool | None


class Plan(NamedTuple):
    set_size: int
    groups: list[np.ndarray]  # of machines that are solved side by side
    cache_rows: int
    fills_cache: bool  # whether the whole matrix is computed at the start
    multiplies_sets: bool  # or else a working set's matrix is read from its rows in the cache
    opening_rows: int  # for each problem's first steps on a CPU, or 0


def _cell_cost(matrix: KernelMatrix) -> int:
    if isinstance(matrix, Computed) and not matrix.x.is_sparse:
        return _FUNCTION_COST + matrix.x.values.shape[1]
    return _FUNCTION_COST


def _opening_rows(matrix: KernelMatrix, variables: int) -> int:
    """As many as take about as long as setting up the rounds, unless they are too few to finish."""
    if not (isinstance(matrix, Computed) and has_loops(*matrix)):
        return 0
    rows = min(_OPENING_WORK // (variables * _cell_cost(matrix)), _MOST_OPENING_ROWS)
    return rows if rows >= _LEAST_ROWS else 0


def plan_for(
    matrix: KernelMatrix, lengths: np.ndarray, settings: Settings, results: int, each: int = 1
) -> Plan:
    """`lengths` has each machine's variables. It has `each` problems. `results` are bytes."""
    like, longest, budget = matrix.like, int(lengths.max()), settings.budget
    set_size, turns = LARGEST_SET, _GPU_ROUNDS
    if like.is_cpu:
        is_small = longest <= LARGEST_SET and longest**2 * _cell_cost(matrix) <= _SMALL_MATRIX
        set_size, turns = LARGEST_SET if is_small else _CPU_SET, _CPU_ROUNDS
    samples, row = len(like), len(like) * like.itemsize
    if isinstance(matrix, Computed):
        is_dense, held = not matrix.x.is_sparse, COPIES * matrix.x.values.nbytes
        cache = max(_CACHE_TO_DATA * held // COPIES, _LEAST_CACHE)
        cache = max(held, _SPARSE_CPU_CACHE) if like.is_cpu and not is_dense else cache
    else:
        is_dense, held, cache = False, matrix.cells.nbytes, _LEAST_CACHE

    held, cache = held + results + 32 * samples, min(settings.cache_bytes or cache, samples * row)
    fewest = min(_LEAST_ROWS * each, samples)
    in_sets = turns * each * len(lengths) * min(set_size, longest) ** 2

    def bytes_of(length: int) -> int:
        sets = (is_dense and not fills) * min(length, set_size) ** 2 * like.itemsize
        return each * (_VARIABLE_BYTES * length + sets)

    for fills in (in_sets >= samples**2, False):  # if there turns out to be room
        least = bytes_of(longest)
        require(least + fewest * row, like.device, "Use fewer samples", budget, held)
        work = max(min(_GROUP_BYTES, least * len(lengths)), least)
        spare = room(like.device, 2 * (cache + work)) // 2  # half of what is free stays so
        spare = spare if budget is None else min(spare, budget - held)
        work = max(min(work, max(spare // 4, spare - cache)), least)
        rows = max(min(cache, spare - work) // row, fewest)
        if rows == samples or not fills:
            break

    most = _MOST_PROBLEMS // each
    if rows < samples and not is_dense:  # the cache must hold all the sets at once
        set_size = min(set_size, rows // each // 4 * 4)
        most = min(most, rows // (each * min(set_size, longest)))
    groups, left = [], np.argsort(-lengths, kind="stable")
    while len(left):
        count = min(work // bytes_of(lengths[left[0]]), most)
        groups.append(left[:count])
        left = left[count:]
    return Plan(
        set_size,
        groups,
        rows,
        fills,
        is_dense,
        _opening_rows(matrix, each * len(lengths) * longest),
    )
