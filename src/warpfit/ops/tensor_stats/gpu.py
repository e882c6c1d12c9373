import torch
import triton
import triton.language as tl
from torch import Tensor

from warpfit.ops.tiles import aligned, tile_indices
from warpfit.ops.tiling import ceil_div, vector_width
from warpfit.runtime.device import DeviceSpec

_TILE = 2048


@triton.jit(do_not_specialize=["size", "steps"])
def _tensor_stats(
    x: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    steps: tl.tensor,
    TILE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    size = aligned(size, VECTOR)
    peaks = tl.zeros((TILE,), x.dtype.element_ty)
    lows = peaks + float("inf")
    squares = tl.zeros((TILE,), tl.float64)
    nans = tl.zeros((TILE,), tl.int1)
    for step in range(steps):
        place = tile_indices(step * tl.num_programs(0) + tl.program_id(0), TILE)
        known = place < size
        cells = tl.load(x + place, known, 0.0)
        if mask is not None:
            known &= tl.load(mask + place, known, 0) != 0
        nans |= known & (cells != cells)
        known &= cells == cells
        lows = tl.where(known & (cells < lows), cells, lows)
        cells = tl.where(known, cells, 0.0)
        peaks = tl.maximum(peaks, tl.abs(cells))
        squares += cells.to(tl.float64) * cells.to(tl.float64)
    out += 4 * tl.program_id(0)
    tl.store(out, tl.max(peaks).to(tl.float64))
    tl.store(out + 1, tl.sum(squares))
    tl.store(out + 2, tl.max(nans.to(tl.int32)).to(tl.float64))
    tl.store(out + 3, tl.min(lows).to(tl.float64))


def tensor_stats(x: Tensor, mask: Tensor | None, spec: DeviceSpec) -> Tensor:
    size = x.numel()
    tiles = ceil_div(size, _TILE)
    programs = min(tiles, 16 * spec.multiprocessors)
    out = x.new_empty(programs, 4, dtype=torch.float64)
    vector = vector_width(size, x.itemsize)
    _tensor_stats[(programs,)](
        x, mask, out, size, ceil_div(tiles, programs), TILE=_TILE, VECTOR=vector
    )
    return out
