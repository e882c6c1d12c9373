"""Lay the patterns out in tiles, and launch the kernel."""

from itertools import chain
from pathlib import Path
from struct import pack

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.mbp import config
from warpfit.ops.mbp.shape import MOMENTUM, SETBACK, Patterns, Shape, Stopping, fours
from warpfit.ops.tiling import ceil_div
from warpfit.runtime import nvrtc
from warpfit.runtime.device import Card


def _tiles(data: Patterns, plan: config.Plan) -> Tensor:
    """As `Network` in tile.cuh describes them."""
    count, tiles = len(data.inputs), ceil_div(len(data.inputs), plan.tile)
    groups = [fours(part.shape[1] + 1) for part in data]
    table = data.inputs.new_zeros(tiles * plan.tile, 4 * sum(groups))
    for part, start in zip(data, [0, 4 * groups[0]], strict=True):
        table[:count, start : start + part.shape[1]] = part
        table[:count, start + part.shape[1]] = 1
    cells = table.view(tiles, plan.tile, -1).mT.reshape(tiles, sum(groups), -1)
    return torch.nn.functional.pad(cells, (0, 4))


class Trainer:
    def __init__(
        self,
        shape: Shape,
        data: Patterns,
        held_out: Patterns | None,
        stopping: Stopping,
        state: Tensor,
        card: Card,
    ) -> None:
        counts = len(data.inputs), len(held_out.inputs) if held_out else 0
        plan, rooms = config.plan(shape, counts[0], state.itemsize, card), config.rooms(shape)
        networks, chunks = state.shape[1], [plan.chunks(count) for count in counts]
        self._plan, self._card, self._chunks = plan, card, sum(chunks)
        far_rooms = 0 if plan.near else plan.grid(networks * self._chunks, card)[0]
        self._buffers = (  # the record holds only their addresses
            torch.cat([_tiles(part, plan) for part in (data, held_out) if part]),
            state,
            state.new_empty(networks, chunks[0], shape.size),
            state.new_empty(networks, self._chunks, dtype=torch.float64),
            state.new_empty(far_rooms, rooms.all_groups, plan.group_cells),
        )
        sets = [(count, ceil_div(count, plan.tile), plan.chunks(count)) for count in counts]
        numbers = [*rooms.network, *chain(*rooms.layers)]
        record = pack(
            f"9q2d5q{len(numbers)}i",
            *(*chain(*sets), plan.chunk_tiles, plan.ways, networks, *stopping),
            *(*(buffer.data_ptr() for buffer in self._buffers), *numbers),
        )
        padded = bytearray(record.ljust(config.record_bytes(shape), b"\0"))
        self._record = torch.frombuffer(padded, dtype=state.dtype).to(state.device)
        self._module = nvrtc.module(
            Path(__file__).with_name("train.cu"),
            card.capability,
            REAL=nvrtc.C_TYPES[state.dtype],
            WIDE=int(state.itemsize == 8),
            TILE=plan.tile,
            NEAR=int(plan.near),
            PREFETCH=128,
            MOMENTUM=MOMENTUM,
            SETBACK=SETBACK,
        )

    def __call__(self, networks: np.ndarray, history: np.ndarray) -> None:
        device = self._record.device
        rows = self._record.new_empty(history.shape, dtype=torch.float64)
        rows[0].copy_(torch.from_numpy(history[0]))
        chosen = torch.from_numpy(np.append(networks, 0)).to(device)  # and the barrier's counter
        blocks, threads = self._plan.grid(len(networks) * self._chunks, self._card)
        self._module.launch(
            "train",
            (blocks,),
            (threads,),
            *(self._record, len(self._record) // 4, chosen, len(networks)),
            *(rows, len(rows) - 1, chosen[-1:]),
            shared=self._plan.shared,
            together=True,
        )
        torch.from_numpy(history).copy_(rows)
