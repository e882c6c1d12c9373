"""A sparse matrix as dense tiles, for jobs whose many columns make dense products the quicker."""

import math
from collections.abc import Sequence

import torch

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.protocols import Held
from warpfit.data.operands.sparse import SparseOperand
from warpfit.data.operands.streamed_sparse import SlabEntries, SparseSlab, StreamedSparseOperand
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import Budget
from warpfit.runtime.precision import Precision

# The share of the cells that must be filled. A GPU's tensor cores need so many columns to gain.
_DENSE_FROM, _DENSE_FROM_ON_GPU, _WIDE = 0.2, 0.02, 128
_ROOM_TO_HOLD = 3  # times the dense matrix, since the solver needs its share


def are_quicker(shape: Sequence[int], entries: int, columns: int, device: torch.device) -> bool:
    least = _DENSE_FROM_ON_GPU if is_gpu(device) and columns >= _WIDE else _DENSE_FROM
    return len(shape) == 2 and columns > 0 and entries >= least * math.prod(shape)


def bytes_to_hold(shape: Sequence[int], dtype: torch.dtype, entry_bytes: int) -> int:
    """For one tile, which is made beside the bytes of its entries."""
    size = math.prod(shape) * dtype.itemsize
    return max(size + entry_bytes, _ROOM_TO_HOLD * size)


def as_tiles(
    operand: SparseOperand | StreamedSparseOperand, precision: Precision, peak: float
) -> Held:
    """One tile if that fits. Otherwise a stream's slabs each become one as they arrive."""
    budget, dtype, device, shape = operand.budget, operand.dtype, operand.device, operand.shape
    if isinstance(operand, SparseOperand):
        cells = operand.entries.write_to(torch.zeros(shape, dtype=dtype, device=device))
    elif budget.make_room(bytes_to_hold(shape, dtype, budget.held) - budget.held):
        cells = torch.zeros(shape, dtype=dtype, device=device)
        for slab in operand.slabs:
            SlabEntries(slab).write_to(
                cells.narrow(operand.cut, slab.first, slab.shape[operand.cut])
            )
    else:
        return _in_turn(operand, precision, peak)
    whole = DenseOperand(cells, [0, 1], precision, peak)
    whole.budget = Budget(device, budget.limit, cells.nbytes)
    return whole


def _in_turn(operand: StreamedSparseOperand, precision: Precision, peak: float) -> Held:
    largest = max(math.prod(slab.shape) for slab in operand.slabs)
    buffer = torch.empty(largest, dtype=operand.dtype, device=operand.device)

    def tile_of(slab: SparseSlab) -> DenseOperand:
        cells = buffer[: math.prod(slab.shape)].view(slab.shape).zero_()
        return DenseOperand(SlabEntries(slab).write_to(cells), [0, 1], precision, peak)

    tiled = StreamedSparseOperand(operand.slabs, operand.shape, operand.cut, tile_of)
    tiled.budget = operand.budget
    return tiled
