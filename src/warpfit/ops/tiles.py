"""Triton helpers that the kernels share.

Kernels do not specialise on sizes, so a new tensor reuses their binaries. Each states the one
fact that matters for speed, how wide its loads may be, through `aligned`. Sizes are annotated
`tl.tensor`: with `int`, Triton would cut them to 32 bits.
"""

from typing import Any

import triton
import triton.language as tl

from warpfit.runtime.caches import folder_until_exit, is_writable
from warpfit.runtime.notice import compiling

if not is_writable(triton.knobs.cache.dir):  # Triton cannot do without a folder
    triton.knobs.cache.dir = folder_until_exit()

_others_listener = triton.knobs.compilation.listener


def _announce(*, src: Any, cache_hit: bool, **details: Any) -> None:
    if not cache_hit and getattr(src, "fn", src).__module__.startswith("warpfit."):
        compiling()
    if _others_listener:
        _others_listener(src=src, cache_hit=cache_hit, **details)


triton.knobs.compilation.listener = _announce


@triton.jit
def aligned(size: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`size` itself, written so that the compiler knows it to be a multiple of VECTOR."""
    return size // VECTOR * VECTOR


@triton.jit
def tile_count(size: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    """For a positive size. Unlike `tl.cdiv`, it does not overflow just under 2³¹."""
    return ((size - 1) // EXTENT + 1).to(tl.int32)


@triton.jit
def tile_indices(tile: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * EXTENT + tl.arange(0, EXTENT)


@triton.jit
def fibre_starts(fibre: tl.tensor, size: tl.tensor, after: tl.tensor) -> tl.tensor:
    """Where the middle-axis fibres of a `(before, size, after)` view start."""
    return fibre // after * after * size + fibre % after
