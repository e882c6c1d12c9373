"""Triton helpers that the kernels share.

Kernels do not specialise on sizes, so a new tensor reuses their binaries. Each states the one
fact that matters for speed, how wide its loads may be, through `aligned`.
"""

import triton
import triton.language as tl


@triton.jit
def aligned(size: int, VECTOR: tl.constexpr) -> tl.tensor:
    """`size` itself, written so that the compiler knows it to be a multiple of VECTOR."""
    return size // VECTOR * VECTOR


@triton.jit
def tile_indices(tile: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * EXTENT + tl.arange(0, EXTENT)


@triton.jit
def fibre_starts(fibre: tl.tensor, size: int, after: int) -> tl.tensor:
    """Where the middle-axis fibres of a `(before, size, after)` view start."""
    return fibre // after * after * size + fibre % after
