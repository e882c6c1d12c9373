"""The update of the gradients, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.smo.duals import Duals
from warpfit.ops.tiles import tile_count, tile_indices
from warpfit.ops.tiling import ceil_div

_ROWS, _COLUMNS = 32, 128


@triton.jit(do_not_specialize=["length", "size", "samples"])
def _subtract(
    gradients: tl.tensor,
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
    tl.store(gradients + place, tl.load(gradients + place, inside) - tl.sum(total, 0), inside)


def update_gradients(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    problems, length = duals.gradient.shape
    _subtract[ceil_div(length, _COLUMNS), problems](
        *(duals.gradient, duals.members, rows, slots, changes),
        *(length, slots.shape[1], rows.shape[1]),
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=8,
    )
