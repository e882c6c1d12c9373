"""The `x` and `mask` of a decomposition: checked at once, and placed on a device later."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import aligned
from warpfit.data.inputs.arrays import as_array, float_type, home_of
from warpfit.data.inputs.coordinates import as_coordinates
from warpfit.data.inputs.disk import DiskArray, left_on_disk
from warpfit.data.inputs.integers import IN_SUMS, has_integers_beyond
from warpfit.data.inputs.labels import labels_of
from warpfit.data.inputs.shards import UNSHARDED, Shard, local_part, shards_of
from warpfit.data.inputs.wrappers import unwrapped
from warpfit.data.operands.cells import Stored, in_memory
from warpfit.data.operands.entries import coalesced
from warpfit.data.operands.make.dense import DenseSource, Needs
from warpfit.data.operands.make.sparse import sparse_operand
from warpfit.data.operands.make.standard import Standard
from warpfit.data.operands.make.values import Rules
from warpfit.data.operands.protocols import Operand
from warpfit.data.operands.work import sweep_work
from warpfit.runtime.device import WAKING, choose_device
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision


class Source:
    """`name` is the argument's, for errors. Unless `signed`, negative values are refused.

    Of a sharded `x`, `shape` is the whole and `values` are this process's.
    """

    def __init__(self, x: Any, mask: Any, name: str = "x", *, signed: bool = True) -> None:
        self._name, self._signed, self.shards = name, signed, UNSHARDED
        given = x
        shard = x = local_part(unwrapped(x, name), name)
        if isinstance(shard, Shard):
            self.shards = shards_of(shard, name)
            x = shard.stand_in() if self.shards.idle else shard.values
            shard.group.require_same({"whether there is a mask": mask is not None})
        self._sparse, hidden = as_coordinates(x := left_on_disk(x), name), None
        self.values: Stored
        if self._sparse is not None:
            self.values = self._sparse.values
        elif isinstance(x, DiskArray):
            self.values = x
        else:
            if isinstance(x, (list, tuple)) and any(map(np.ma.isMaskedArray, x)):
                x = np.ma.stack(x)
            if np.ma.isMaskedArray(x):
                x, hidden = x.data, x.mask if np.ma.is_masked(x) else None
            self.values = checks.as_tensor_of_order_2_or_more(x, name)
        own = self.values if self._sparse is None else self._sparse
        self.shape: tuple[int, ...] = tuple((shard if isinstance(shard, Shard) else own).shape)
        checks.refuse_complex(self.values, name)
        if 0 in self.shape:
            raise ValueError(f"{name} is empty: its shape is {self.shape}")
        self.home = home_of(self.values)
        self.names, self.labels = labels_of(given, len(self.shape))
        self.stored_only = isinstance(mask, str)
        if self.stored_only and mask != "stored":
            raise ValueError(f"mask must be an array of booleans or 'stored', not {mask!r}")
        if self.stored_only and self._sparse is None:
            raise ValueError(f"mask='stored' is for a sparse {name}, but this one is dense")
        with self.shards.group.together():
            self._mask = None if mask is None or self.stored_only else self._checked_mask(mask)
        if hidden is not None:
            given = self._mask.numpy(force=True) if isinstance(self._mask, Tensor) else self._mask
            self._mask = ~hidden if given is None else ~hidden & given

    def device_for(
        self, requested: str | torch.device, rank: int, sweeps: float, if_incomplete: float = 3
    ) -> torch.device:
        """`sweeps` are those of all starts. Missing cells make the job `if_incomplete` as long."""
        entries = None if self._sparse is None else self.values.shape[0]
        work = sweeps * sweep_work(self.shape, entries, rank)
        # Looking for NaN takes a pass, so it is done only where the answer decides.
        if requested == "auto" and work <= WAKING < work * if_incomplete and self._is_incomplete():
            work *= if_incomplete
        return choose_device(requested, self.home, work)

    def dtype_for(self, requested: Any) -> torch.dtype:
        """Resolve `dtype=`. None takes float64 for integers that a fit in float32 would blur."""
        if requested is None and float_type(self.values) is None:
            mask = self._mask if self._sparse is None else None
            if self.shards.group.any(has_integers_beyond(IN_SUMS, self.values, mask)):
                return torch.float64
        return checks.solver_dtype(self.values, requested)

    def _is_incomplete(self) -> bool:
        has_nan = isinstance(self.values, np.ndarray) and bool(np.isnan(self.values.min(initial=0)))
        return has_nan or self.stored_only or self._mask is not None

    def _checked_mask(self, mask: Any) -> Stored:
        """This process's part of it."""
        mask = unwrapped(aligned(mask, (self.names, self.labels), "mask"), "mask")
        mask, shards = local_part(mask, "mask"), self.shards
        values = left_on_disk(mask.values if isinstance(mask, Shard) else mask)
        array = values if isinstance(values, DiskArray) else as_array(values, "mask")
        shape = mask.shape if isinstance(mask, Shard) else tuple(array.shape)
        if shape != self.shape:
            raise ValueError(f"mask must have the shape of {self._name}, {self.shape}, not {shape}")
        if shards.idle:
            return np.ones(self.values.shape, bool)
        if isinstance(mask, Shard):
            if mask.mode != shards.mode or array.shape != self.values.shape:
                raise ValueError(f"mask must be whole, or sharded as {self._name} is")
        elif shards.mode is not None:
            own = slice(shards.first, shards.first + shards.size)
            array = array[*[slice(None)] * shards.mode, own]
        if array.dtype in (bool, torch.bool):
            return array
        observed = (numbers := in_memory(array)) == 1
        if not (observed | (numbers == 0)).all():
            raise ValueError("mask must hold only True or 1 for observed cells, and False or 0")
        return observed

    def operand(
        self,
        dtype: torch.dtype,
        device: torch.device,
        precision: Precision,
        budget: int | None,
        standard: Standard | None = None,
        needs: Needs | None = None,
    ) -> Operand:
        """`standard` centres and scales the data, and learns whatever it does not know yet.

        Dense data is streamed if it does not fit beside what a solver `needs`.
        """
        narrowed = (float_type(self.values), dtype) == (torch.float64, torch.float32)
        rules = Rules(self._name, self._signed, dtype, self._has_any_value if narrowed else None)
        if self._sparse is None:
            values = self.values.detach() if isinstance(self.values, Tensor) else self.values
            dense = DenseSource(values, self._mask, self.shards, rules, device, precision, budget)
            operand = dense.operand(standard, needs)
        elif standard:
            return self.densified(dtype, device, budget).operand(
                dtype, device, precision, budget, standard
            )
        else:
            mask = None if self._mask is None else in_memory(self._mask)
            operand = sparse_operand(self._sparse, mask, self.stored_only, rules, device, budget)
        if operand.missing and not operand.missing.seen[0].any():
            raise ValueError(f"{self._name} has no observed cell: all are missing")
        return operand

    def densified(self, dtype: torch.dtype, device: torch.device, budget: int | None) -> "Source":
        if self._sparse is None:
            return self
        remedy = "Centring, scaling and holding out cells need the data dense. Use less of it"
        require(2 * math.prod(self.shape) * dtype.itemsize, device, remedy, budget)
        places, values = self._sparse.place(self._name, dtype, device)
        indices, values = coalesced(torch.stack(places), values)
        cells = values.new_full(self.shape, math.nan if self.stored_only else 0)
        cells[*indices] = values
        return Source(cells, self._mask, self._name, signed=self._signed)

    def _has_any_value(self) -> bool:
        """Whether an observed cell is not zero in float64."""
        wide = self.operand(torch.float64, torch.device("cpu"), "highest", None, needs=lambda _: 0)
        return wide.squared_norm > 0
