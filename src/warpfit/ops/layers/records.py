"""Passes and schedules as the structs of pass.cuh."""

from struct import pack

import numpy as np
from torch import Tensor

from warpfit.ops.layers.config import Share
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

# Whether the depth is contiguous in the left factor, and in the right one.
LAYOUTS = ((True, True), (True, False), (False, False))


class CompareRows(Compare):
    """The second half of a comparison whose scores are in `out` already."""


_KINDS = (Load, Activate, Compare, Differentiate, Update, CompareRows)
_UNSHARED = Share(0, 0, 0, 0)


def _matrix(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), max(x.stride()[-2:]))


def record(work: Pass, share: Share = _UNSHARED, ends_phase: bool = False) -> bytes:
    noise, rule = getattr(work, "noise", CLEAN), getattr(work, "rule", OptimiserSettings("sum"))
    option, other, factor, moment_stride = 0, None, 0.0, 0
    if isinstance(work, Load):
        left, right, layout = work.source, None, 0  # its one column may have any stride
        left_pitch = left.stride(0)
        function, option = int(work.labels), int(work.ahead)
    else:
        left, right, left_pitch = work.left, work.right, max(work.left.stride())
        layout = LAYOUTS.index((left.stride(1) == 1, right.stride(0) == 1))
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
        f"14i9q8{'f' if work.out.itemsize == 4 else 'd'}",
        *(_KINDS.index(type(work)), function, option, NOISES.index(noise.kind), noise.stream),
        *(*work.out.shape, left.shape[1]),
        *(share.tiling * len(LAYOUTS) + layout, *share[1:], ends_phase, 0),
        *(left.data_ptr(), left_pitch, *_matrix(right), *_matrix(work.out)),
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
