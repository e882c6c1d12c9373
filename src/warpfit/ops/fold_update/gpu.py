from pathlib import Path

from torch import Tensor

from warpfit.ops.als_update.models import VANISHED, Models
from warpfit.ops.fold_update.layout import Blocks, shared_memory
from warpfit.ops.row_step.config import PASSES, TINY
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("fold_update.cu")
_THREADS = 256


def fold_update(
    models: Models,
    blocks: Blocks,
    mode: int,
    product: Tensor,
    gain: Tensor,
    nonnegative: bool,
    spec: DeviceSpec,
) -> None:
    count, rank, size = product.shape
    module = rtc.module(
        _SOURCE,
        spec,
        REAL=rtc.C_TYPES[product.dtype],
        THREADS=_THREADS,
        CLASSES=blocks.seen.shape[1],
        BOUNDED=int(nonnegative),
        PASSES=PASSES,
        TINY=TINY,
        VANISHED=VANISHED,
    )
    module.launch(
        "fold_update",
        (count,),
        (_THREADS,),
        *(models.factors[mode], product, models.weights, models.controls, gain),
        *(blocks.seen, blocks.ranks, blocks.orders[mode], blocks.starts[mode], blocks.grams),
        gain.new_empty(count, 3, rank, size),
        *(len(models.factors), mode, rank, size, models.ridge),
        shared=shared_memory(rank),
    )
