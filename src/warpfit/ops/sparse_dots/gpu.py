from pathlib import Path

from torch import Tensor

from warpfit.ops.sparse_rows import SparseRows
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_THREADS, _WINDOW = 256, 2048


def sparse_dots(x: SparseRows, by_feature: SparseRows, out: Tensor, spec: DeviceSpec) -> None:
    source, (rows, width) = Path(__file__).with_name("sparse_dots.cu"), out.shape
    rtc.module(source, spec, THREADS=_THREADS, WINDOW=_WINDOW).launch(
        "sparse_dots",
        (rows * ceil_div(width, _WINDOW),),
        (_THREADS,),
        *(*x.as_csr[:3], *by_feature.as_csr[:3], out, rows, width),
    )
