"""Products of matrices of dense blocks. Only the patterns of the blocks are searched and sorted."""

import torch

from warpfit.ops import bsr, csr, spgemm
from warpfit.ops.csr import Csr
from warpfit.ops.dispatch import runs_loops
from warpfit.ops.spgemm.result import allocate


def suit(a: Csr, b: Csr) -> bool:
    """Whether two matrices of blocks are quicker to multiply as such than as CSR."""
    (down, depth), (inner, across) = a.values.shape[1:], b.values.shape[1:]
    if depth != inner or down * depth * across == 1 or spgemm.is_empty(a, b) or spgemm.is_wide(b):
        return False
    return runs_loops(a.values.device) or spgemm.spec_for(a) is not None


def _pattern_of(a: Csr, b: Csr) -> Csr:
    """The blocks of the product."""
    a, b = (
        x._replace(values=x.values.new_zeros(len(x.columns), dtype=torch.float32)) for x in (a, b)
    )
    return spgemm.multiply(a, b)._replace(values=a.values[:0].clone())


def multiply(a: Csr, b: Csr, pattern: Csr | None = None) -> Csr:
    """The ordered product of checked matrices of blocks, as CSR."""
    pattern = pattern or _pattern_of(a, b)
    down, across = a.values.shape[1], b.values.shape[2]
    entries, shape = len(pattern.columns) * down * across, (a.shape[0] * down, b.shape[1] * across)
    index = csr.index_type(max(entries, *shape), pattern.pointers.dtype)
    pointers = bsr.pointers_of_cells(pattern.pointers.to(index), down, across)
    c = allocate(pointers, entries, a, b)._replace(shape=shape)
    if (spec := spgemm.spec_for(a)) is not None:
        from warpfit.ops.spgemm.gpu import scatter

        scatter.add_blocks(a, b, pattern, c, spec)
    else:
        from warpfit.ops.spgemm import cpu

        cpu.add_blocks(a, b, pattern, c)
    return c


class BlockPlan:
    def __init__(self, a: Csr, b: Csr) -> None:
        self._factors, self._pattern = (csr.own_pattern(a), csr.own_pattern(b)), _pattern_of(a, b)

    def __call__(self, a: Csr, b: Csr) -> Csr | None:
        """None if the blocks are not those of the plan."""
        for x, own in zip((a, b), self._factors, strict=True):
            if x.values.shape[1:] != own.values.shape[1:] or not csr.same_pattern(x, own):
                return None
        return multiply(a, b, self._pattern)
