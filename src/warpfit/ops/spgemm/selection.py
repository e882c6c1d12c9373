"""Which entries of a product are kept."""

from typing import NamedTuple

from warpfit.ops import csr
from warpfit.ops.csr import Csr


class Selection(NamedTuple):
    """Of the places in `mask`, the `top_k` largest values of each row that are above `threshold`.

    NaN is above every number, and ties go to the lower column. The mask has the operands' index
    type, and its values are not read.
    """

    mask: Csr | None = None
    top_k: int | None = None
    threshold: float | None = None  # a value of the operands' type

    def within(self, mask: Csr | None) -> "Selection":
        return self if mask is None else Selection(mask, self.top_k, self.threshold)

    @property
    def compares(self) -> bool:
        return self.top_k is not None or self.threshold is not None

    @property
    def keeps_all(self) -> bool:
        return self.mask is None and not self.compares


KEEP_ALL = Selection()


def above(c: Csr, threshold: float | None) -> Csr:
    if threshold is None or not len(c.values) or c.values.min().item() > threshold:
        return c
    return csr.where(c, (c.values <= threshold).logical_not_())


def check_all(a: Csr, b: Csr, mask: Csr | None = None) -> None:
    csr.check(a, "a")
    csr.check(b, "b")
    if mask is not None:
        csr.check(mask, "mask")
