from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.sparse_mttkrp import config
from warpfit.ops.tiling import add_splits, ceil_div, lanes_for
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("sparse_mttkrp.cu")


def _in_vectors(factor: Tensor) -> Tensor:
    """With rows that are whole, aligned pieces of 16 bytes."""
    spare = -factor.shape[1] % (16 // factor.itemsize)
    return (pad(factor, (0, spare)) if spare or factor.data_ptr() % 16 else factor).contiguous()


def sparse_mttkrp(
    rows: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    factors: Sequence[Tensor],
    size: int,
    rows_rise: bool,
    spec: DeviceSpec,
) -> Tensor:
    columns, factors = factors[0].shape[1], [*map(_in_vectors, factors)]
    width = factors[0].shape[1]
    vectors = width * values.itemsize // 16
    lanes, count = lanes_for(vectors), len(values)

    def blocks_for(count: int) -> int:
        return ceil_div(count * lanes, config.CHUNK * config.THREADS) * ceil_div(vectors, lanes)

    copies = 1 if rows_rise else config.copies_for(16 * size * vectors, blocks_for(count))
    out, spacing = values.new_zeros(copies, size, width), 1
    while True:
        chunks = ceil_div(count, config.CHUNK)
        carries = values.new_empty(chunks, width) if rows_rise and chunks > 1 else None
        module = rtc.module(
            _SOURCE,
            spec,
            REAL=rtc.C_TYPES[values.dtype],
            INDEX=rtc.C_TYPES[rows.dtype],
            FACTORS=len(factors),
            CARRIED=int(spacing > 1),
            ATOMIC=int(not rows_rise),
            LANES=lanes,
            CHUNK=config.CHUNK,
            THREADS=config.THREADS,
        )
        arrays = (rows, values, *indices[: len(factors)], *factors, out)
        rtc.launch_in_turn(
            [(rtc.Entry(module, "sparse_mttkrp", config.THREADS), blocks_for(count))],
            values.get_device(),
            *(array.data_ptr() for array in arrays),
            0 if carries is None else carries.data_ptr(),
            *(count, spacing, size, vectors, copies),
        )
        if carries is None:
            return add_splits(out)[:, :columns]
        factors, count, spacing = [carries], chunks, spacing * config.CHUNK
