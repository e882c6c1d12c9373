"""Passes and schedules as the structs of pass.cuh."""

from struct import pack

import numpy as np
from torch import Tensor

from warpfit.ops.layers.config import Share, SparseTiling
from warpfit.ops.layers.passes import (
    ACTIVATIONS,
    CLEAN,
    MOMENTS,
    NOISES,
    Activate,
    Compare,
    Differentiate,
    Load,
    OptimiserSettings,
    Pass,
    Schedule,
    Update,
)
from warpfit.ops.sparse_rows import SparseRows

# Whether the depth is contiguous in the left factor, and in the right one.
LAYOUTS = ((True, True), (True, False), (False, False))


class CompareRows(Compare):
    """The second half of a comparison whose scores are in `out` already."""


_KINDS = (Load, Activate, Compare, Differentiate, Update, CompareRows)
_UNSHARED = Share(0, 0, 0, 0)


def _matrix(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), max(x.stride()[-2:]))


def addresses(x: SparseRows) -> list[int]:
    """The `Entries` of sparse.cuh."""
    return [array.data_ptr() for array in (x.pointers, x.rows, x.columns, x.values)]


def record(
    work: Pass, share: Share = _UNSHARED, ends_phase: bool = False, entries: int = 0
) -> bytes:
    """`entries` is the address of the `Entries` of a pass that reads sparse rows."""
    noise, rule = getattr(work, "noise", CLEAN), getattr(work, "rule", OptimiserSettings("sum"))
    option, other, factor, moment_stride = 0, None, 0.0, 0
    variant, tile = 0, (0, 0)
    if isinstance(work, Load):
        source, function, option = work.source, int(work.labels), int(work.ahead)
        depth, right = source.shape[1], (entries, 0)
        if isinstance(source, Tensor):
            left = source.data_ptr(), source.stride(0)  # its one column may have any stride
        else:
            left = source.fill.data_ptr(), 0
    else:
        depth, left, right = work.left.shape[1], (entries, 0), _matrix(work.right)
        if isinstance(share.tiling, SparseTiling):
            variant, tile = share.tiling.parts, (share.tiling.rows, share.tiling.log_columns)
        elif isinstance(work.left, Tensor):
            layout = LAYOUTS.index((work.left.stride(1) == 1, work.right.stride(0) == 1))
            variant, left = share.tiling * len(LAYOUTS) + layout, _matrix(work.left)
        if isinstance(work, Update):
            function, option = list(MOMENTS).index(rule.kind), work.penalised
            other, moment_stride = work.moments, work.moments.stride(0)
        else:
            function = ACTIVATIONS.index(work.activation)
    match work:
        case Activate():
            other, factor = work.weighted, work.sign
        case Compare():
            other, factor = work.targets, work.scale
        case Differentiate():
            other = work.units
    return pack(
        f"13i2h9q8{'f' if work.out.itemsize == 4 else 'd'}",
        *(_KINDS.index(type(work)), function, option, NOISES.index(noise.kind), noise.stream),
        *(*work.out.shape, depth),
        *(variant, *share[1:], ends_phase, *tile),
        *(*left, *right, *_matrix(work.out)),
        *(*_matrix(other), moment_stride),
        *(noise.level, noise.gain, factor),
        *(rule.momentum, 1 - rule.momentum, 1 - rule.beta_2, rule.epsilon, 0),
    )


def table(schedule: Schedule) -> np.ndarray:
    """The `Step`s, then the `Sample`s, in one array, which makes one copy to the GPU."""
    cells = np.empty(4 * len(schedule.rows) + 2 * schedule.rows.size)
    steps, samples = np.split(cells, [4 * len(schedule.rows)])
    np.stack(schedule[2:], -1, out=steps.reshape(-1, 4))
    np.stack(schedule[:2], -1, out=samples.reshape(*schedule.rows.shape, 2))
    return cells
