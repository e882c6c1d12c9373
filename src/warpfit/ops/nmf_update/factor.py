"""What an update of NMF takes."""

from typing import NamedTuple

import torch
from torch import Tensor

# A component with a smaller squared length counts as zero. The data is scaled to be near 1.
DEAD = 1e-30
# A stretched step that overshoots zero leaves this share of an entry, so that it can return.
SHRINK = 1e-4


class FactorUpdate(NamedTuple):
    l1: float
    l2: float
    step: float  # how far to stretch the plain update, from 0 to 2
    passes: int = 0  # of coordinate descent; none makes the update multiplicative
    power: float = 1.0  # of a multiplicative update's ratio
    least: float = 0.0  # that a multiplicative update leaves of an entry that it does not zero

    @property
    def of_descent(self) -> tuple[int, float, float, float]:
        """As compiled loops take it."""
        return self.passes, float(self.l1), float(self.l2), float(self.step)


class Factor(NamedTuple):
    """One factor of models side by side, and what least squares needs of it. All contiguous."""

    values: Tensor  # (models, rank, size)
    units: Tensor  # each component at length 1, or 0
    gram: Tensor  # (models, rank, rank) in float64
    # (models, 2) in float64, from before the last descent: the 1-norms of the projected gradient
    # and of the products that it came from.
    gradient_norms: Tensor

    @staticmethod
    def of(values: Tensor) -> "Factor":
        models, rank, _ = values.shape
        gram = values.new_empty(models, rank, rank, dtype=torch.float64)
        factor = Factor(values, torch.empty_like(values), gram, gram.new_zeros(models, 2))
        factor.refresh()
        return factor

    @property
    def lengths(self) -> Tensor:
        squares = self.gram.diagonal(0, 1, 2)
        return squares.sqrt().where(squares > DEAD, 0)

    @property
    def cosines(self) -> Tensor:
        """The Gram matrix of the units."""
        inverse = self.gram.diagonal(0, 1, 2).clamp(min=DEAD).rsqrt_()
        return self.gram * inverse[..., None] * inverse[:, None]

    def refresh(self) -> None:
        """After a change of `values`."""
        wide = self.values.double()
        torch.bmm(wide, wide.mT, out=self.gram)
        self.normalise()

    def normalise(self) -> None:
        """After a change of `gram`."""
        inverse = self.lengths.reciprocal().nan_to_num_(posinf=0).to(self.values.dtype)
        torch.mul(self.values, inverse[..., None], out=self.units)


class MovingFactor(NamedTuple):
    """A `Factor` whose products are of its values, and are kept up to date from its moves."""

    values: Tensor
    moves: Tensor  # in bfloat16: the change that the last update made
    gram: Tensor
    gradient_norms: Tensor
