"""From a sparse tensor's entries to its operand."""

import math

import torch

from warpfit.data.inputs.arrays import Array, to_tensor
from warpfit.data.inputs.coordinates import Coordinates
from warpfit.data.operands.entries import Entries, coalesced
from warpfit.data.operands.make.values import LESS, Rules
from warpfit.data.operands.protocols import Operand, times_power_of_two
from warpfit.data.operands.sparse import SparseMaskedOperand, SparseOperand, StoredOperand
from warpfit.ops.csr import index_type
from warpfit.runtime.memory import require


def sparse_operand(
    x: Coordinates,
    mask: Array | None,
    stored_only: bool,
    rules: Rules,
    device: torch.device,
    budget: int | None,
) -> Operand:
    holes, dtype = None, rules.dtype
    if mask is not None:
        holes = (~to_tensor(mask, torch.bool, device)).nonzero().T
    count, order = (
        math.prod(x.values.shape) + (0 if holes is None else holes.shape[1]),
        len(x.shape),
    )
    index = index_type(max(*x.shape, count))
    # A sorted copy for each mode, twice that for counting missing cells, and room to sort.
    copies = order * (2 if stored_only else 1) + 1
    allocated = count * (copies * (order * index.itemsize + dtype.itemsize) + 24)
    require(allocated, device, LESS, budget)
    places, values = x.place(rules.name, dtype, device)
    indices = torch.stack([place.to(index) for place in places])
    if holes is not None:  # NaN swallows whatever is stored there
        indices = torch.cat([indices, holes.to(index)], 1)
        values = torch.cat([values, values.new_full(holes.shape[1:], math.nan)])
    indices, values = coalesced(indices, values)

    if values.isinf().any():
        raise rules.infinite_at(indices[:, values.isinf()][:, 0].tolist())
    hidden = values.isnan()
    holes, complete = indices[:, hidden], not hidden.any()
    if not complete:
        indices, values = indices[:, ~hidden], values[~hidden]
    least, most = map(float, values.aminmax()) if len(values) else (0.0, 0.0)
    if least < 0 and not rules.signed:
        raise rules.negative_at(indices[:, values < 0][:, 0].tolist(), float(values[values < 0][0]))
    if len(values) + holes.shape[1] < math.prod(x.shape):
        least = min(least, 0)
    if exponent := rules.exponent(peak := max(-least, most)):
        values = times_power_of_two(values.clone(), -exponent)
    entries = Entries(indices.contiguous(), values, x.shape)
    operand: SparseOperand
    if stored_only:
        operand = StoredOperand(entries)
    else:
        operand = (
            SparseOperand(entries) if complete else SparseMaskedOperand(entries, holes.contiguous())
        )
    operand.exponent, operand.allocated, operand.budget = exponent, allocated, budget
    operand.extremes = (math.ldexp(least, -exponent), math.ldexp(peak, -exponent))
    return operand
