"""Dot products between two sets of sparse rows, in float64, as a dense matrix.

Each entry of a row adds a multiple of one row of the other set's transpose, so the time goes by the
pairs of entries that meet. Those of one result are added in order, so it repeats to the bit.
"""

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.sparse_dots import gpu, reference
from warpfit.ops.sparse_rows import SparseRows
from warpfit.runtime.memory import empty


def sparse_dots(x: SparseRows, by_feature: SparseRows, out: Tensor | None = None) -> Tensor:
    """`x @ by_feature`. `out` is contiguous."""
    out = empty((len(x), by_feature.shape[1]), x.values) if out is None else out
    if (spec := spec_for("sparse_dots", out)) is not None:
        gpu.sparse_dots(x, by_feature, out, spec)
    elif runs_loops(out.device):
        from warpfit.ops.sparse_dots import cpu

        cpu.sparse_dots(x, by_feature, out)
    else:
        reference.sparse_dots(x, by_feature, out)
    return out
