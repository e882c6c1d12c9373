from pathlib import Path

import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.smo.duals import FLAT, SHRINKAGE, STEPS_EACH, Duals
from warpfit.ops.tiles import tile_count, tile_indices
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import nvrtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("smo.cu")
_EACH = 2
_ROWS, _COLUMNS = 32, 128


def solve_sets(
    duals: Duals, sets: Tensor, kernel: Tensor, tol: float, most_steps: int, spec: DeviceSpec
) -> Tensor:
    problems, size = sets.shape
    real = nvrtc.C_TYPES[kernel.dtype]
    module = nvrtc.module(
        _SOURCE, spec.capability, REAL=real, EACH=_EACH, SHRINKAGE=SHRINKAGE, FLAT=FLAT
    )
    changes = duals.beta.new_empty(sets.shape)
    module.launch(
        "solve_sets",
        (problems,),
        (32 * ceil_div(size, 32 * _EACH),),
        *(kernel, sets, duals.beta, duals.slope, duals.low, duals.high, duals.steps, changes),
        *(size, duals.beta.shape[1], most_steps, STEPS_EACH * size, tol),
    )
    return changes


@triton.jit(do_not_specialize=["length", "size", "samples"])
def _subtract(
    slopes: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    changes: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    samples: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    problem, variable = tl.program_id(1).to(tl.int64), tile_indices(tl.program_id(0), COLUMNS)
    place, inside = problem * length + variable, variable < length
    sample = tl.load(members + place, inside, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float64)
    for step in range(tile_count(size, ROWS)):
        k = tile_indices(step, ROWS)
        slot = tl.load(slots + problem * size + k, k < size, -1)[:, None]
        change = tl.load(changes + problem * size + k, k < size, 0.0)[:, None]
        total += change * tl.load(rows + slot * samples + sample[None, :], slot >= 0, 0.0)
    tl.store(slopes + place, tl.load(slopes + place, inside) - tl.sum(total, 0), inside)


def update_slopes(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    problems, length = duals.slope.shape
    _subtract[ceil_div(length, _COLUMNS), problems](
        *(duals.slope, duals.members, rows, slots, changes),
        *(length, slots.shape[1], rows.shape[1]),
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=8,
    )
