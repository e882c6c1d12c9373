"""Lay the patterns out in tiles, and launch the kernel."""

from itertools import chain
from pathlib import Path
from struct import pack

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.mbp import config
from warpfit.ops.mbp.shape import MOMENTUM, SETBACK, Patterns, Shape, Stopping, bands
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision


def _tiles(data: Patterns, plan: config.Plan) -> Tensor:
    """As `Network` in tile.cuh describes them."""
    count, tiles = len(data.inputs), ceil_div(len(data.inputs), plan.tile)
    sizes = [8 * bands(part.shape[1] + 1) for part in data]
    table = data.inputs.new_zeros(tiles * plan.tile, sum(sizes))
    for part, start in zip(data, [0, sizes[0]], strict=True):
        table[:count, start : start + part.shape[1]] = part
        table[:count, start + part.shape[1]] = 1
    result = table.new_zeros(tiles, sum(sizes), plan.tile + 4)
    result[..., :-4] = table.view(tiles, plan.tile, -1).mT
    return result


class Trainer:
    def __init__(
        self,
        shape: Shape,
        data: Patterns,
        held_out: Patterns | None,
        stopping: Stopping,
        networks: int,
        precision: Precision,
        spec: DeviceSpec,
    ) -> None:
        x, counts = data.inputs, (len(data.inputs), len(held_out.inputs) if held_out else 0)
        plan, layout = config.plan(shape, len(x), x.itemsize, spec), config.tile_layout(shape)
        self._plan, self._spec, self._chunks = plan, spec, sum(map(plan.chunks, counts))
        scratch_blocks = 0 if plan.shared_units else plan.grid(networks, self._chunks, spec).blocks
        self._buffers = (  # the record holds only their addresses
            torch.cat([_tiles(part, plan) for part in (data, held_out) if part]),
            x.new_zeros(networks, plan.chunks(len(x)), shape.size),  # nothing writes the padding
            x.new_empty(networks, self._chunks, dtype=torch.float64),
            x.new_empty(scratch_blocks, layout.all_rows, plan.tile + 4),
        )
        sets = [
            (ceil_div(n, plan.tile), plan.chunks(n), plan.last_log_strips(n), 1 / max(n, 1))
            for n in counts
        ]
        numbers = [*layout.network, *chain(*layout.layers)]
        record = pack(
            f"3qd3qd2q3d4q{len(numbers)}i",
            *(*chain(*sets), plan.chunk_tiles, plan.ways, *stopping),
            *(*(buffer.data_ptr() for buffer in self._buffers), *numbers),
        )
        padded = bytearray(record.ljust(config.record_bytes(shape), b"\0"))
        self._record = torch.frombuffer(padded, dtype=x.dtype).to(x.device)
        self._module = rtc.module(
            Path(__file__).with_name("train.cu"),
            spec,
            REAL=rtc.C_TYPES[x.dtype],
            WIDE=int(x.itemsize == 8),
            COARSE=int(precision == "fast" and x.itemsize == 4),
            TILE=plan.tile,
            SHARED_UNITS=int(plan.shared_units),
            SHARED_WEIGHTS=int(plan.shared_weights),
            PREFETCH=128,
            MOMENTUM=MOMENTUM,
            SETBACK=SETBACK,
        )

    def __call__(self, state: Tensor, progress: np.ndarray, epochs: int) -> Tensor:
        count = len(progress)
        # The last row is the barrier's counter. One array makes one copy to the GPU.
        table = np.stack([progress, progress, np.zeros_like(progress)])
        rows = torch.from_numpy(table).to(state.device)
        history = rows.new_empty(count, epochs, 2)
        grid = self._plan.grid(count, self._chunks, self._spec)
        self._module.launch(
            "train",
            (grid.blocks,),
            (grid.threads,),
            *(self._record, len(self._record) // 4, state, count, rows, history, epochs),
            *(int(grid.alone), rows[2]),
            shared=self._plan.shared,
            cooperative=not grid.alone,
        )
        progress[:] = rows[epochs % 2].numpy(force=True)
        return history
