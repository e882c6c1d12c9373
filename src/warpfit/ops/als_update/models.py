from dataclasses import dataclass

from torch import Tensor

# A component whose squared weight is below this is zero: its direction cannot be normalised.
VANISHED = 1e-290
# So much of a component's old direction is too little to matter, but its square is still in range.
TRACE = 1e-140


@dataclass(frozen=True)
class Models:
    """CP models of one rank, side by side. All tensors are contiguous and change in place."""

    factors: list[Tensor]  # (models, rank, size) in the data's type; rows have length 1 or 0
    weights: Tensor  # (models, rank), float64 like the rest
    grams: Tensor  # (modes, models, rank, rank)
    controls: Tensor  # (models, 2): the relaxation, between 0 and 2, and the damping
    ridge: float
    # (modes, models, rank), if a mode has one: the penalty on each row of its factor. Times the
    # squared weight it is part of the loss, so to the other modes it is a ridge.
    penalties: Tensor | None = None
