"""Lay a program out for one of the two kernels, and launch it."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from struct import pack

import torch
from torch import Tensor

from warpfit.ops.layers import config
from warpfit.ops.layers.passes import (
    MOMENTS,
    Activate,
    Compare,
    Load,
    Pass,
    Phases,
    Schedule,
    Update,
    is_sparse,
)
from warpfit.ops.layers.records import LAYOUTS, CompareRows, addresses, record, table
from warpfit.ops.layers.sparse import FilledRows, SparseBatch
from warpfit.ops.sparse_rows import SparseRows
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision


class SparseInputs:
    """A table with the `Entries` of each pass that reads sparse rows."""

    def __init__(self, passes: list[Pass]) -> None:
        self._passes = [work for work in passes if is_sparse(work)]
        self._table = passes[0].out.new_zeros(len(self._passes), 4, dtype=torch.int64)

    def __len__(self) -> int:
        return len(self._passes)

    def address_for(self, work: Pass) -> int:
        return self._table[self._passes.index(work)].data_ptr() if is_sparse(work) else 0

    def prepare(self, samples: Tensor) -> list[SparseRows]:
        """Point the table at the matrices for these steps, which must outlive the launch."""
        batches = cache(lambda source: source[samples.long()])
        matrices = []
        for work in self._passes:
            x = work.source if isinstance(work, Load) else work.left
            if isinstance(x, FilledRows):
                matrices.append(x.sparse)
            elif isinstance(x, SparseBatch):
                matrices.append(x.stacked(batches(x.source)))
        self._table.copy_(torch.tensor([addresses(x) for x in matrices], device="cpu"))
        return matrices


@dataclass(frozen=True)
class Trainer:
    """Both kernels take the same arguments."""

    module: rtc.Module
    records: Tensor
    count: int
    blocks: int
    shared: int
    signals: Tensor  # through which blocks wait for one another
    steps_a_launch: int
    sparse: SparseInputs | None = None

    def __call__(self, schedule: Schedule) -> Tensor:
        steps, batch = schedule.rows.shape
        cells = torch.from_numpy(table(schedule)).to(self.records.device)
        _held = self.sparse.prepare(cells[4 * steps :: 2]) if self.sparse else None
        losses = cells.new_empty(self.blocks)
        arguments = self.records, self.count, cells[4 * steps :], batch, cells, steps
        self.module.launch(
            "train",
            (self.blocks,),
            (config.THREADS,),
            *(*arguments, self.signals.zero_(), losses),
            shared=self.shared,
            cooperative=True,
        )
        return losses


def _module(name: str, update: Update, spec: DeviceSpec, **macros: object) -> rtc.Module:
    return rtc.module(
        Path(__file__).with_name(name),
        spec,
        REAL=rtc.C_TYPES[update.out.dtype],
        WIDE=int(update.out.itemsize == 8),
        WARPS=config.THREADS // spec.warp,
        PREFETCH=128,
        OPTIMISER=update.rule.kind.upper(),
        **macros,
    )


def _on_gpu(records: bytes, like: Tensor) -> Tensor:
    return torch.frombuffer(bytearray(records), dtype=torch.int64).to(like.device)


def _is_softmax(work: Pass) -> bool:
    return isinstance(work, Compare) and work.activation == "softmax"


def _with_wide_softmax_apart(phases: Phases, widest: int) -> Phases:
    result: Phases = []
    for phase in phases:
        result.append([])
        later: list[Pass] = []
        for work in phase:
            if isinstance(work, Compare) and _is_softmax(work) and work.out.shape[1] > widest:
                later.append(CompareRows(**vars(work)))
                result[-1].append(Activate(work.left, work.right, work.out, "identity"))
            else:
                result[-1].append(work)
        result += [later] if later else []
    return result


def _job(work: Pass) -> config.Job:
    rows, columns = work.out.shape
    if isinstance(work, (Load, CompareRows)):
        return config.Job(rows, columns, whole_rows=_is_softmax(work))
    touches = 2 + 2 * len(work.moments) if isinstance(work, Update) else 2
    entries = work.left.entries if isinstance(work.left, SparseBatch) else 0
    return config.Job(rows, columns, work.left.shape[1], touches, _is_softmax(work), entries)


def _variant(
    tiling: config.Tiling, layout: tuple[bool, bool], itemsize: int, spec: DeviceSpec
) -> str:
    grouped = tiling.by_groups(itemsize, spec)
    name, shape = ("by_groups", tiling[:2]) if grouped else ("by_warps", tiling[:4])
    arguments = *shape, tiling.depth_bytes // itemsize, *map(int, layout)
    return f"{name}<{', '.join(map(str, arguments))}>"


def in_batches(phases: Phases, update: Update, precision: Precision, spec: DeviceSpec) -> Trainer:
    itemsize = update.out.itemsize
    tilings = config.tilings(itemsize, spec)
    phases = _with_wide_softmax_apart(phases, min(tilings[-1].columns, config.WIDEST_SOFTMAX))
    plan = config.plan([tuple(map(_job, phase)) for phase in phases], itemsize, spec)
    sparse = SparseInputs([work for phase in phases for work in phase])
    records = [
        record(work, share, work is phase[-1], sparse.address_for(work))
        for phase, shares in zip(phases, plan.shares, strict=True)
        for work, share in zip(phase, shares, strict=True)
    ]
    variants = [
        _variant(tiling, layout, itemsize, spec) for tiling in tilings for layout in LAYOUTS
    ]
    module = _module(
        "batches.cu",
        update,
        spec,
        COARSE=int(precision == "fast" and itemsize == 4),
        SCRATCH_BYTES=config.scratch_bytes(spec),
        VARIANTS=" ".join(f"VARIANT({i}, {variant})" for i, variant in enumerate(variants)),
        LOAD_COLUMNS=config.LOAD_COLUMNS,
        CACHED_PASSES=config.RECORD_BYTES // len(records[0]),
        SPARSE=int(bool(sparse)),
        SPARSE_COLUMNS=config.SPARSE_COLUMNS,
        GATHERS=config.gathers(itemsize),
    )
    placed = _on_gpu(b"".join(records), update.out)
    setting = plan.blocks, spec.shared_memory, placed.new_empty(1), plan.steps_a_launch
    return Trainer(module, placed, len(records), *setting, sparse)


def online(passes: list[Pass], updates: list[Update], spec: DeviceSpec) -> Trainer | None:
    """For back-propagation of single samples, if the network fits in shared memory."""
    # In order: inputs and targets are loaded ahead, layers go up, and their updates come down.
    loads = [record(work) for work in passes if isinstance(work, Load) and work.ahead]
    forward = [work for work in passes if isinstance(work, (Activate, Compare))]
    pairs = [record(up) + record(down) for up, down in zip(forward, updates[::-1], strict=True)]
    widths = [updates[-1].out.shape[1] - 1, *(work.out.shape[1] for work in forward)]

    def network(boxes: int, vectors: tuple[int, ...], layers: tuple[tuple[int, ...], ...]) -> bytes:
        rest = (pair + pack("7q", *layer) for pair, layer in zip(pairs, layers, strict=True))
        return b"".join([*loads, pack("5q", len(pairs), boxes, *vectors), *rest])

    size, like = len(network(0, (0,) * 3, ((0,) * 7,) * len(pairs))), updates[0].out
    plan = config.online_plan(widths, MOMENTS[updates[0].rule.kind], size, like.itemsize, spec)
    if plan is None:
        return None
    placed = _on_gpu(network(plan.boxes, plan.vectors, plan.layers), like)
    boxes = placed.new_empty(2 * plan.boxes * like.itemsize // 4)
    module = _module("online.cu", updates[0], spec)
    return Trainer(
        module, placed, len(placed), plan.blocks, plan.shared, boxes, plan.steps_a_launch
    )
