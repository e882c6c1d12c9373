"""From a sparse tensor's entries to its operand."""

import math

import torch

from warpfit.data.inputs.arrays import times_power_of_two, to_tensor
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.inputs.disk import in_memory
from warpfit.data.operands.entries import Entries, coalesced
from warpfit.data.operands.make.values import USE_LESS, ValueChecks
from warpfit.data.operands.sparse import SparseMaskedOperand, SparseOperand, StoredOperand
from warpfit.ops.csr import index_type
from warpfit.runtime.memory import Budget, require


def densified(source: CheckedInput, placement: Placement) -> CheckedInput:
    if source.sparse is None:
        return source
    dtype, device, _, max_memory = placement
    remedy = "Centring, scaling and holding out cells need the data dense. Use less of it"
    require(2 * math.prod(source.shape) * dtype.itemsize, device, remedy, max_memory)
    places, values = source.sparse.place(source.name, dtype, device)
    indices, values = coalesced(torch.stack(places), values)
    cells = values.new_full(source.shape, math.nan if source.stored_only else 0)
    cells[*indices] = values
    return CheckedInput(cells, source.mask, source.name, signed=source.signed)


def sparse_operand(
    source: CheckedInput, placement: Placement, checks: ValueChecks
) -> SparseOperand:
    x, (dtype, device, _, max_memory), holes = source.sparse, placement, None
    assert x is not None
    if source.mask is not None:
        holes = (~to_tensor(in_memory(source.mask), torch.bool, device)).nonzero().T
    count, order = (
        math.prod(x.values.shape) + (0 if holes is None else holes.shape[1]),
        len(x.shape),
    )
    index = index_type(max(*x.shape, count))
    # A sorted copy for each mode, twice that for counting missing cells, and room to sort.
    copies = order * (2 if source.stored_only else 1) + 1
    allocated = count * (copies * (order * index.itemsize + dtype.itemsize) + 24)
    budget = Budget(device, max_memory).after(allocated, USE_LESS)
    places, values = x.place(checks.name, dtype, device)
    indices = torch.stack([place.to(index) for place in places])
    if holes is not None:  # NaN swallows whatever is stored there
        indices = torch.cat([indices, holes.to(index)], 1)
        values = torch.cat([values, values.new_full(holes.shape[1:], math.nan)])
    indices, values = coalesced(indices, values)

    if values.isinf().any():
        raise checks.infinite_at(indices[:, values.isinf()][:, 0].tolist())
    hidden = values.isnan()
    holes, complete = indices[:, hidden], not hidden.any()
    if not complete:
        indices, values = indices[:, ~hidden], values[~hidden]
    least, most = map(float, values.aminmax()) if len(values) else (0.0, 0.0)
    if least < 0 and not checks.signed:
        raise checks.negative_at(
            indices[:, values < 0][:, 0].tolist(), float(values[values < 0][0])
        )
    if len(values) + holes.shape[1] < math.prod(x.shape):
        least = min(least, 0)
    if exponent := checks.exponent(peak := max(-least, most)):
        values = times_power_of_two(values.clone(), -exponent)
    entries = Entries(indices.contiguous(), values, x.shape)
    operand: SparseOperand
    if source.stored_only:
        operand = StoredOperand(entries)
    else:
        operand = (
            SparseOperand(entries) if complete else SparseMaskedOperand(entries, holes.contiguous())
        )
    operand.exponent, operand.budget = exponent, budget
    operand.extremes = (math.ldexp(least, -exponent), math.ldexp(peak, -exponent))
    return operand
