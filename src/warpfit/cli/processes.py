"""A fit's processes: one, or those of torchrun, each with its own slices of the data."""

import math
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
import torch.distributed as dist

from warpfit.data.inputs.arrays import memory_order, transposed
from warpfit.data.inputs.disk import DiskArray
from warpfit.data.inputs.disk_matrix import DiskMatrix
from warpfit.data.inputs.shards import Shard
from warpfit.data.inputs.wrappers import Labelled
from warpfit.data.operands.make.slabs import mode_to_cut
from warpfit.data.operands.stream import axis_to_cut, spare_memory
from warpfit.runtime.device import choose_device, is_gpu
from warpfit.runtime.group import Group
from warpfit.runtime.memory import parse_budget


def _mode_to_shard(values: Any, processes: int) -> int:
    if isinstance(values, (np.ndarray, DiskArray)):
        modes, cells = memory_order(values), math.prod(values.shape) // processes
        return modes[axis_to_cut(transposed(values, modes), cells)]
    is_on_disk = isinstance(values, DiskMatrix)
    mode = int(values.format == "csc") if is_on_disk else mode_to_cut(values.shape)
    if values.shape[mode] < processes:
        raise ValueError(f"sparse data of shape {values.shape} is too small for so many processes")
    return mode


def _slices(values: Any, mode: int, first: int, stop: int) -> Any:
    if isinstance(values, DiskMatrix):
        return values.narrowed(first, stop)
    if isinstance(values, (np.ndarray, DiskArray)):
        return values[*[slice(None)] * mode, slice(first, stop)]
    whole = values.tocoo()
    own = (first <= whole.coords[mode]) & (whole.coords[mode] < stop)
    places = [index[own] - first * (m == mode) for m, index in enumerate(whole.coords)]
    shape = (*whole.shape[:mode], stop - first, *whole.shape[mode + 1 :])
    return scipy.sparse.coo_array((whole.data[own], tuple(places)), shape)


@dataclass
class Processes:
    device: str | torch.device
    group: Group
    is_distributed: bool

    def seed_for(self, seed: int | None, checkpoint: Path | None = None) -> int | None:
        """One is drawn, so that the run can be repeated. A checkpoint would not know it again."""
        drawn = self.group.broadcast(secrets.randbelow(10**6))
        return drawn if seed is None and checkpoint is None else seed

    def local_shard(self, data: Labelled, max_memory: str | None) -> Labelled:
        """This process's slices of `data`, in memory if they are on disk and fit."""
        values, group = data.values, self.group
        if self.is_distributed:
            if values.ndim < 2 or 0 in values.shape:  # which the fit refuses
                return data
            mode = _mode_to_shard(values, group.size)
            first, stop = (values.shape[mode] * (group.rank + n) // group.size for n in (0, 1))
            values = _slices(values, mode, first, stop)
        if isinstance(values, DiskArray):  # decoding it once is quicker than in every pass
            on_host = max_memory and choose_device(self.device).type == "cpu"
            budget = parse_budget(max_memory) if on_host else None
            if values.nbytes <= spare_memory(torch.device("cpu"), budget):
                values = np.asarray(values)
        if self.is_distributed:
            values = Shard(values, mode, data.values.shape, group)
        return data._replace(values=values)


def _local_device(requested: str) -> torch.device:
    processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if (device := choose_device(requested)).type == "cpu" or processes == 1:
        return device
    if ":" in requested:
        raise ValueError(
            f"{processes} processes cannot share {requested}. Leave out --device, and choose their "
            "GPUs with CUDA_VISIBLE_DEVICES"
        )
    if processes > gpus:
        raise ValueError(
            f"{processes} processes need a GPU each, but PyTorch sees {gpus}. Start fewer, or "
            "give --device cpu"
        )
    return choose_device(f"cuda:{os.environ['LOCAL_RANK']}")


@contextmanager
def join_processes(device: str) -> Iterator[Processes]:
    """Join torchrun's process group, if there is one. Only its first process shows warnings."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        chosen = device if device == "auto" else choose_device(device)
        yield Processes(chosen, Group(), is_distributed=False)
        return
    if is_gpu(own := _local_device(device)):
        torch.cuda.set_device(own)
    dist.init_process_group("nccl" if is_gpu(own) else "gloo")
    if dist.get_rank():
        warnings.simplefilter("ignore")
    group = Group(dist.group.WORLD, own)
    try:
        yield Processes(own, group, is_distributed=True)
    except BaseException:
        if own.type == "cpu":  # NCCL could wait for the others
            group.close()
        raise
    group.close()


def resume_note(checkpoint: Path | None) -> list[str]:
    """A line for the summary of a fit that is about to start, if it will resume."""
    return [f"resumed from {checkpoint}"] if checkpoint and checkpoint.exists() else []
