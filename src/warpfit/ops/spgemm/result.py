from torch import Tensor

from warpfit.ops.csr import Csr
from warpfit.runtime import memory


def allocate(pointers: Tensor, entries: int, a: Csr, b: Csr) -> Csr:
    """The product of `a` and `b` with its `pointers`, and room for the rest."""
    shape = (a.shape[0], b.shape[1])
    if not pointers.is_cpu:  # a GPU refuses at once what it cannot hold, and a host would swap
        return Csr(pointers, pointers.new_empty(entries), a.values.new_empty(entries), shape)
    size = entries * (pointers.itemsize + a.values.itemsize)
    remedy = f"The product has {entries:,} entries. Multiply fewer rows of a at a time"
    memory.require(size, pointers.device, remedy)
    columns, values = memory.empty((entries,), pointers), memory.empty((entries,), a.values)
    return Csr(pointers, columns, values, shape)
