import math
from pathlib import Path

from torch import Tensor

from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_THREADS, _MOST_SAMPLES = 256, 2048  # of a block
_BLOCKS_EACH = 8
_SPREAD_CELLS, _MOST_COPIES = 1 << 16, 64


def copies_for(samples: int, shape: tuple[int, ...]) -> int:
    """Atomics on a few sums wait for each other, so blocks add to different copies."""
    return max(min(_SPREAD_CELLS // math.prod(shape), _MOST_COPIES, samples // _MOST_SAMPLES), 1)


def move(
    x: Rows,
    weights: Tensor | None,
    roundings: Tensor,
    old: Tensor,
    new: Tensor,
    digits: Tensor,
    spec: DeviceSpec,
) -> None:
    is_sparse = isinstance(x, SparseRows)
    macros = {"SPARSE": int(is_sparse), "THREADS": _THREADS, "MOST_SAMPLES": _MOST_SAMPLES}
    module = rtc.module(
        Path(__file__).with_name("move.cu"), spec, REAL=rtc.C_TYPES[x.dtype], **macros
    )
    span = min(ceil_div(len(x), _BLOCKS_EACH * spec.multiprocessors), _MOST_SAMPLES)
    arrays = x.as_csr[:3] if isinstance(x, SparseRows) else (0, 0, x)
    module.launch(
        "move",
        (ceil_div(len(x), span),),
        (_THREADS,),
        *(*arrays, 0 if weights is None else weights, roundings, old, new, digits),
        *(len(x), span, *digits.shape),
    )
