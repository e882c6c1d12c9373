"""Sums of contiguous tensors on a card, for the launchers of CUDA kernels."""

from pathlib import Path

from torch import Tensor

from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime import nvrtc

_SOURCE = Path(__file__).with_name("sums.cu")
_THREADS = 256


def _module(x: Tensor, capability: int) -> nvrtc.Module:
    return nvrtc.module(_SOURCE, capability, REAL=nvrtc.C_TYPES[x.dtype], THREADS=_THREADS)


def add_parts(parts: Tensor, capability: int) -> Tensor:
    """Along the first axis: the second stage of a split sum."""
    if len(parts) == 1:
        return parts[0]
    out = parts.new_empty(parts.shape[1:])
    sharers = smallest_tile(ceil_div(len(parts), 8), (1, 2, 4, 8))
    grid, block = (ceil_div(out.numel() * sharers, _THREADS),), (_THREADS // sharers, sharers)
    arguments = (parts, out, len(parts), out.numel())
    _module(parts, capability).launch("add_parts", grid, block, *arguments, early=True)
    return out


def add_rows(rows: Tensor, capability: int) -> Tensor:
    """Along the last axis, which stays with size 1.

    It overlaps the launch before it, which must follow its own predecessor and not write `rows`.
    """
    out, length = rows.new_empty(*rows.shape[:-1], 1), rows.shape[-1]
    grid, block = (out.numel(),), (smallest_tile(length // 4, (128, 256, 512, 1024)),)
    _module(rows, capability).launch("add_rows", grid, block, rows, out, length, early=True)
    return out
