"""Sums of contiguous tensors on a GPU, for the launchers of CUDA kernels."""

from pathlib import Path

from torch import Tensor

from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("sums.cu")
THREADS = 256


def _module(x: Tensor, spec: DeviceSpec) -> rtc.Module:
    return rtc.module(_SOURCE, spec, REAL=rtc.C_TYPES[x.dtype], THREADS=THREADS)


def block_for(parts: int) -> tuple[int, int]:
    """The cells and the sharers of a block that uses split_sum.cuh."""
    sharers = smallest_tile(ceil_div(parts, 8), (1, 2, 4, 8))
    return THREADS // sharers, sharers


def add_parts(parts: Tensor, spec: DeviceSpec) -> Tensor:
    """Along the first axis: the second stage of a split sum."""
    if len(parts) == 1:
        return parts[0]
    out = parts.new_empty(parts.shape[1:])
    block, arguments = block_for(len(parts)), (parts, out, len(parts), out.numel())
    grid = (ceil_div(out.numel(), block[0]),)
    _module(parts, spec).launch("add_parts", grid, block, *arguments, pdl=True)
    return out


def add_rows(rows: Tensor, spec: DeviceSpec) -> Tensor:
    """Along the last axis, which stays with size 1.

    It overlaps the launch before it, which must follow its own predecessor and not write `rows`.
    """
    out, length = rows.new_empty(*rows.shape[:-1], 1), rows.shape[-1]
    grid, block = (out.numel(),), (smallest_tile(length // 4, (128, 256, 512, 1024)),)
    _module(rows, spec).launch("add_rows", grid, block, rows, out, length, pdl=True)
    return out
