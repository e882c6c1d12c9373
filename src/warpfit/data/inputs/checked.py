"""The `x` and `mask` of a decomposition: checked once."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import aligned
from warpfit.data.inputs.arrays import as_array, float_type, home_of
from warpfit.data.inputs.coordinates import as_coordinates
from warpfit.data.inputs.disk import DiskArray, Stored, in_memory, left_on_disk
from warpfit.data.inputs.disk_matrix import DiskMatrix, contents_of
from warpfit.data.inputs.integers import IN_SUMS, has_integers_beyond
from warpfit.data.inputs.labels import coords_of, labels_of
from warpfit.data.inputs.shards import UNSHARDED, Shard, local_part, shards_of
from warpfit.data.inputs.work import sweep_work
from warpfit.data.inputs.wrappers import Coords, unwrapped
from warpfit.runtime.device import GPU_START_UP_WORK, choose_device
from warpfit.runtime.memory import parse_budget
from warpfit.runtime.precision import Precision, check_precision


class Placement(NamedTuple):
    """Where and how a solver holds the data."""

    dtype: torch.dtype
    device: torch.device
    precision: Precision = "highest"
    max_memory: int | None = None


class CheckedInput:
    """`name` is the argument's, for errors. Unless `signed`, negative values are refused.

    Of a sharded `x`, `shape` is the whole and `values` are this process's.
    """

    def __init__(self, x: Any, mask: Any, name: str = "x", *, signed: bool = True) -> None:
        self.name, self.signed, self.shards = name, signed, UNSHARDED
        self.original = x  # whose kind of array the results take
        shard = x = local_part(contents_of(x, name), name)
        if isinstance(shard, Shard):
            self.shards = shards_of(shard, name)
            x = shard.stand_in() if self.shards.idle else shard.values
            shard.group.require_same({"whether there is a mask": mask is not None})
        self.sparse, hidden = as_coordinates(x := left_on_disk(x), name), None
        self.values: Stored
        if self.sparse is not None:
            self.values = self.sparse.values
        elif isinstance(x, DiskArray):
            self.values = x
        else:
            if isinstance(x, (list, tuple)) and any(map(np.ma.isMaskedArray, x)):
                x = np.ma.stack(x)
            if np.ma.isMaskedArray(x):
                x, hidden = x.data, x.mask if np.ma.is_masked(x) else None
            self.values = checks.as_tensor_of_order_2_or_more(x, name)
        own = self.values if self.sparse is None else self.sparse
        self.shape: tuple[int, ...] = tuple((shard if isinstance(shard, Shard) else own).shape)
        checks.refuse_complex(self.values, name)
        if 0 in self.shape:
            raise ValueError(f"{name} is empty: its shape is {self.shape}")
        self.home = home_of(self.values)
        self.names, self.labels = labels_of(self.original, len(self.shape))
        self.stored_only = isinstance(mask, str)
        if self.stored_only and mask != "stored":
            raise ValueError(f"mask must be an array of booleans or 'stored', not {mask!r}")
        if self.stored_only and self.sparse is None:
            raise ValueError(f"mask='stored' is for a sparse {name}, but this one is dense")
        with self.shards.group.sharing_errors():
            self.mask = None if mask is None or self.stored_only else self._checked_mask(mask)
        if hidden is not None:
            given = self.mask.numpy(force=True) if isinstance(self.mask, Tensor) else self.mask
            self.mask = ~hidden if given is None else ~hidden & given

    @cached_property
    def coords(self) -> Coords:
        return coords_of(self.original)

    def device_for(
        self, requested: str | torch.device, rank: int, sweeps: float, if_incomplete: float = 3
    ) -> torch.device:
        """`sweeps` are those of all starts. Missing cells make the job `if_incomplete` as long."""
        entries = None if self.sparse is None else self.values.shape[0]
        work = sweeps * sweep_work(self.shape, entries, rank)
        # Looking for NaN takes a pass, so it is done only where the answer decides.
        if (
            requested == "auto"
            and work <= GPU_START_UP_WORK < work * if_incomplete
            and self._is_incomplete()
        ):
            work *= if_incomplete
        return choose_device(requested, self.home, work)

    def placement(
        self, dtype: Any, device: torch.device, precision: Precision, max_memory: int | str | None
    ) -> Placement:
        """Check and resolve a fit's arguments of these names."""
        check_precision(precision)
        return Placement(self.dtype_for(dtype), device, precision, parse_budget(max_memory))

    def dtype_for(self, requested: Any) -> torch.dtype:
        """Resolve `dtype=`. None takes float64 for integers that a fit in float32 would blur."""
        if requested is None and float_type(self.values) is None:
            mask = self.mask if self.sparse is None else None
            if self.shards.group.any(has_integers_beyond(IN_SUMS, self.values, mask)):
                return torch.float64
        return checks.solver_dtype(self.values, requested)

    def _is_incomplete(self) -> bool:
        has_nan = isinstance(self.values, np.ndarray) and bool(np.isnan(self.values.min(initial=0)))
        return has_nan or self.stored_only or self.mask is not None

    def _checked_mask(self, mask: Any) -> Stored:
        """This process's part of it."""
        mask = unwrapped(aligned(mask, (self.names, self.labels), "mask"), "mask")
        mask, shards = local_part(mask, "mask"), self.shards
        mask = mask[:] if isinstance(mask, DiskMatrix) else mask  # which is refused as sparse
        values = left_on_disk(mask.values if isinstance(mask, Shard) else mask)
        array = values if isinstance(values, DiskArray) else as_array(values, "mask")
        shape = mask.shape if isinstance(mask, Shard) else tuple(array.shape)
        if shape != self.shape:
            raise ValueError(f"mask must have the shape of {self.name}, {self.shape}, not {shape}")
        if shards.idle:
            return np.ones(self.values.shape, bool)
        if isinstance(mask, Shard):
            if mask.mode != shards.mode or array.shape != self.values.shape:
                raise ValueError(f"mask must be whole, or sharded as {self.name} is")
        elif shards.mode is not None:
            own = slice(shards.first, shards.first + shards.size)
            array = array[*[slice(None)] * shards.mode, own]
        if array.dtype in (bool, torch.bool):
            return array
        observed = (numbers := in_memory(array)) == 1
        if not (observed | (numbers == 0)).all():
            raise ValueError("mask must hold only True or 1 for observed cells, and False or 0")
        return observed
