from torch import Tensor

from warpfit.ops.sparse_rows import SparseRows


def sparse_dots(x: SparseRows, by_feature: SparseRows, out: Tensor) -> None:
    out.zero_()
    for row, sums in zip(x.split(1), out, strict=True):
        met = by_feature[row.columns]
        sums.index_add_(0, met.columns, met.values * row.values[met.rows])
