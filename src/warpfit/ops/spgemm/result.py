from torch import Tensor

from warpfit.ops.csr import Csr
from warpfit.runtime import memory


def allocate(pointers: Tensor, entries: int, a: Csr, b: Csr) -> Csr:
    """The product of `a` and `b` with its `pointers`, and room for the rest."""
    # A GPU refuses at once what it cannot hold. A host would start to swap.
    if pointers.is_cpu:
        size = entries * (pointers.itemsize + a.values.itemsize)
        remedy = f"The product has {entries:,} entries. Multiply fewer rows of a at a time"
        memory.require(size, pointers.device, remedy)
    columns, values = memory.empty((entries,), pointers), memory.empty((entries,), a.values)
    return Csr(pointers, columns, values, (a.shape[0], b.shape[1]))
