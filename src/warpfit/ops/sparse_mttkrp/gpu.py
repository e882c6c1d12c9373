from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.divergence import Divergence
from warpfit.ops.sparse_mttkrp import config
from warpfit.ops.spmm.matrix import Term
from warpfit.ops.tiling import add_splits, ceil_div, lanes_for
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("sparse_mttkrp.cu")


class Model(NamedTuple):
    own: Tensor  # the factor along the rows
    models: int  # side by side
    term: Term
    scale: float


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
    model: Model | None = None,
) -> Tensor:
    columns, factors = factors[0].shape[1], [*map(_in_vectors, factors)]
    width = factors[0].shape[1]
    vectors = width * values.itemsize // 16
    span = lanes_for(vectors) if model is None else vectors // model.models
    lanes, count = lanes_for(span), len(values)

    def blocks_for(count: int) -> int:
        return ceil_div(count * lanes, config.CHUNK * config.THREADS) * ceil_div(vectors, span)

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
            TERM="plain" if model is None else model.term,
            BETA=1,
            FLOOR=Divergence(1, 1).floor(values.dtype),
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
            0 if model is None else model.own.data_ptr(),
            *(count, spacing, size, vectors, copies, span),
            int(np.float64(model.scale if model else 1).view(np.int64)),
        )
        if carries is None:
            return add_splits(out)[:, :columns]
        factors, count, spacing, model = [carries], chunks, spacing * config.CHUNK, None


def _side_by_side(factor: Tensor) -> Tensor:
    """`(size, models × width)`, where each model's components are whole vectors."""
    spare = -factor.shape[1] % (16 // factor.itemsize)
    return pad(factor.permute(2, 0, 1), (0, spare)).contiguous().flatten(1)


def model_sums(
    indices: Tensor,
    values: Tensor,
    factors: Sequence[Tensor],
    mode: int,
    term: Term,
    scale: float,
    spec: DeviceSpec,
) -> Tensor:
    (count, rank, size), others = factors[mode].shape, [*map(_side_by_side, factors)]
    places, model = [*indices], Model(others.pop(mode), count, term, scale)
    sums = sparse_mttkrp(places.pop(mode), places, values, others, size, True, spec, model)
    return sums.T.view(count, -1, size)[:, : 1 if term == "loss" else rank].contiguous()
