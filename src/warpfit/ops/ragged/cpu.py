from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.ragged.runs import Runs
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import in_ranges, threads_for

_TILE = 256  # rows that stay in the cache


@compiled("contract", "reassoc")
def _grams(z: Any, starts: Any, out: Any, first: int, stop: int) -> None:
    for job in range(first, stop):
        model, run = divmod(job, len(starts) - 1)
        for top in range(starts[run], starts[run + 1], _TILE):
            end = min(top + _TILE, starts[run + 1])
            for r in range(z.shape[1]):
                for s in range(r + 1):
                    total, left, right = 0.0, z[model, r, top:end], z[model, s, top:end]
                    for i in range(len(left)):
                        total += np.float64(left[i]) * right[i]
                    out[model, run, s, r] = out[model, run, r, s] = out[model, run, r, s] + total


@compiled("contract")
def _products(z: Any, starts: Any, matrices: Any, out: Any, first: int, stop: int) -> None:
    sums = np.zeros(_TILE)
    for job in range(first, stop):
        model, run = divmod(job, len(starts) - 1)
        for top in range(starts[run], starts[run + 1], _TILE):
            end = min(top + _TILE, starts[run + 1])
            for r in range(z.shape[1]):
                for s in range(z.shape[1]):
                    weight, own = matrices[model, run, s, r], z[model, s, top:end]
                    for i in range(len(own)):
                        sums[i] += weight * own[i]
                own = out[model, r, top:end]
                for i in range(len(own)):
                    own[i], sums[i] = sums[i], 0


def _run(loop: Any, z: Tensor, runs: Runs, *arrays: Tensor) -> Tensor:
    work = partial(loop, z.numpy(), runs.starts, *(array.numpy() for array in arrays))
    in_ranges(work, len(z) * len(runs), threads_for(z.numel() * z.shape[1]))
    return arrays[-1]


def grams(z: Tensor, runs: Runs) -> Tensor:
    models, rank, _ = z.shape
    return _run(_grams, z, runs, z.new_zeros(models, len(runs), rank, rank, dtype=torch.float64))


def products(z: Tensor, matrices: Tensor, runs: Runs) -> Tensor:
    return _run(_products, z, runs, matrices, z.new_empty(z.shape))
