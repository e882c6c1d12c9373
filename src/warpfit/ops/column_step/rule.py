from typing import NamedTuple

from torch import Tensor

NO_CONSTRAINT, UNIMODAL, SPARSE, SMOOTH = range(4)
LEAST_CURVATURE = 1e-6  # of a row, over the mean. A slice with no observed cell has none itself
LONGEST = 1 << 26  # rows, so that 32 bits reach all of a kernel's work planes


class Rule(NamedTuple):
    """A constraint, as the kernels take it."""

    kind: int
    strength: float
    bounded: bool  # at zero

    def penalties(self, factor: Tensor) -> Tensor:
        """Of each row of `factor (..., size)`, in float64."""
        rows = factor.double()
        if self.kind == SPARSE:
            return self.strength * rows.abs().sum(-1).square() / rows.shape[-1]
        return self.strength * rows.diff().square().sum(-1)
