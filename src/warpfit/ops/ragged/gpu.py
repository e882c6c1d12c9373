from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.ragged import config
from warpfit.ops.ragged.runs import Runs
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec

_SOURCE = Path(__file__).with_name("ragged.cu")


def _module(z: Tensor, spec: DeviceSpec) -> rtc.Module:
    return rtc.module(_SOURCE, spec, REAL=rtc.C_TYPES[z.dtype], TILE=config.plan(z.shape[1]).tile)


def _over_pieces(name: str, z: Tensor, runs: Runs, spec: DeviceSpec, *arrays: Tensor) -> None:
    (models, rank, rows), (pieces, _), plan = z.shape, runs.pieces, config.plan(z.shape[1])
    arguments: tuple[Tensor | int, ...] = (z, pieces, *arrays, rank, rows, len(pieces), len(runs))
    grid = (models * len(pieces),)
    _module(z, spec).launch(name, grid, (plan.threads,), *arguments, shared=plan.shared)


def grams(z: Tensor, runs: Runs, spec: DeviceSpec) -> Tensor:
    (models, rank, _), (pieces, firsts) = z.shape, runs.pieces
    parts = z.new_empty(models, len(pieces), rank, rank, dtype=torch.float64)
    _over_pieces("grams", z, runs, spec, parts)
    if len(pieces) == len(runs):
        return parts
    out = parts.new_empty(models, len(runs), rank, rank)
    arguments = (parts, firsts, out, out.numel(), rank**2, len(pieces), len(runs))
    _module(z, spec).launch("add_pieces", (ceil_div(out.numel(), 128),), (128,), *arguments)
    return out


def products(z: Tensor, matrices: Tensor, runs: Runs, spec: DeviceSpec) -> Tensor:
    _over_pieces("products", z, runs, spec, matrices, out := z.new_empty(z.shape))
    return out
