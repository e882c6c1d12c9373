"""Products of which only some entries are kept, on a GPU."""

import torch

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.gpu import scatter
from warpfit.ops.spgemm.gpu.workspace import Workspace
from warpfit.ops.spgemm.kernels import kernels_for
from warpfit.ops.spgemm.result import allocate
from warpfit.ops.spgemm.selection import Selection, above, check_all
from warpfit.runtime import memory
from warpfit.runtime.device import DeviceSpec

_FIXED_BYTES = 12_000  # a header, and the allocator's rounding of each array
_BYTES_A_ROW = 80
_SMALL_RESULT = 256 << 20


def _by_rows(a: Csr, b: Csr, selection: Selection, room: int, spec: DeviceSpec) -> Csr:
    """Each row is cut in shared memory. Entries that the threshold drops may take `room` bytes."""
    (_, top_k, threshold), rows, index = selection, a.shape[0], a.pointers.dtype
    kernels = kernels_for(a.values.dtype, index, index, spec, selecting=True)
    pointers = a.pointers.new_empty(rows + 1)
    work = Workspace(a, b, pointers, range(rows), kernels, top_k=top_k)
    if (entries := work.count(True, 0)) is None:
        check_all(a, b)
        return _by_rows(a, csr.ordered(b), selection, room, spec)
    floor = None if threshold is None else a.values.new_full((), threshold)
    if floor is not None and (top_k is None or entries * (a.values.itemsize + 18) > room):
        counts = work.count_above(a, b, floor)
        entries, pointers[1:] = int(counts.sum()), counts.cumsum(0)
    if csr.index_type(entries, index) != index:
        return _by_rows(a.indexed_by(torch.int64), b.indexed_by(torch.int64), selection, room, spec)
    c = allocate(pointers, entries, a, b)
    work.compute(a, b, c, threshold=floor)
    return above(c, threshold)


def _at_once(a: Csr, b: Csr, selection: Selection, spare: int | None, spec: DeviceSpec) -> Csr:
    if selection.mask is not None:
        c = scatter.masked(a, b, selection.mask, spec)
    elif config.has_few_heavy_rows(a, b, spare, spec):
        c = scatter.dense(a, b, spare, spec)
    else:
        return _by_rows(a, b, selection, _SMALL_RESULT if spare is None else spare, spec)
    c = above(c, selection.threshold)
    if selection.top_k is None or not len(c.columns):
        return c
    return _by_rows(csr.identity(c), c, Selection(top_k=selection.top_k), 0, spec)


def select(a: Csr, b: Csr, selection: Selection, budget: int | None, spec: DeviceSpec) -> Csr:
    if budget is None:
        return _at_once(a, b, selection, None, spec)
    mask, device = selection.mask, a.values.device
    # An entry of the mask has a sum, a flag and a number, and may have a copy to cut further.
    bytes_an_entry = 2 * a.values.itemsize + 26
    entries = 0 if mask is None else len(mask.columns)
    spare = budget - _FIXED_BYTES - _BYTES_A_ROW * a.shape[0] - bytes_an_entry * entries
    if spare >= 0:
        return _at_once(a, b, selection, spare, spec)

    check_all(a, b, mask)
    b, before = csr.ordered(b), _BYTES_A_ROW * torch.arange(a.shape[0] + 1, device="cpu")
    if mask is not None:
        before += bytes_an_entry * mask.pointers.cpu().long()
    memory.require(_FIXED_BYTES + int(before.diff().max()), device, "Free some", budget)
    parts = []  # they wait on the host, or joining them would take a second result's memory
    for block in csr.runs_of_rows(before, budget - _FIXED_BYTES):
        own = selection._replace(mask=mask and csr.slice_rows(mask, block))
        part = csr.slice_rows(a, block)
        if len(part.columns) and (own.mask is None or len(own.mask.columns)):
            parts.append(_at_once(part, b, own, 0, spec).to("cpu"))
        else:
            parts.append(csr.empty((len(block), b.shape[1]), a).to("cpu"))
    return csr.stack(parts).to(device)
