"""A Multiple Back-Propagation network as one flat vector, and the records of its training."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from warpfit.ops.tiling import ceil_div

# The planes of a state, (planes, networks, size). SAVED is at the best training loss, and KEPT at
# the best held-out one.
PLANES = WEIGHTS, VELOCITY, LAST_GRADIENT, STEP, SAVED, SAVED_GRADIENT, KEPT = range(7)
FIRST_STEP, MOMENTUM = 0.7, 0.7
SETBACK = 1.001**2  # of the loss, which undoes the steps since its best


class Progress(NamedTuple):
    """With no samples held out, the training loss stands in for theirs."""

    epochs: float = 0
    best_loss: float = math.inf
    best_held_loss: float = math.inf
    mark: float = math.inf  # the held-out RMS error at its last fall by `tol`
    idle: float = 0  # epochs since then


class Stopping(NamedTuple):
    patience: float
    tol: float
    plateau: float = math.inf  # no epoch is idle until the training loss has been below this


class Patterns(NamedTuple):
    inputs: Tensor  # NaN where missing
    targets: Tensor


class Parts(NamedTuple):
    """Views of the weights. A matrix is (inputs + 1, units), with the biases in its last row."""

    main: list[Tensor]
    space: list[Tensor | None]  # for each layer, from the network's inputs
    selectors: Tensor | None  # (4, inputs): weights and biases for the main network, then the space


def bands(count: int) -> int:
    return ceil_div(count, 8)


def pitch(inputs: int) -> int:
    """An odd number of bands, which sets neighbouring rows in different banks."""
    return 8 * (bands(inputs) | 1)


@dataclass(frozen=True)
class Shape:
    """Each matrix is stored a unit to a row, and padded with zeros to bands of eight both ways."""

    widths: tuple[int, ...]  # inputs, hidden layers, outputs
    selective: tuple[bool, ...]  # for each layer; never the last
    missing: bool  # whether the inputs are selective
    linear: bool  # whether the outputs are

    @cached_property
    def blocks(self) -> list[tuple[int, int]]:
        """The inputs and units of each layer's main and space matrices, then of the selectors.

        What is absent has no units.
        """
        features, blocks = self.widths[0], []
        for i, selective in enumerate(self.selective):
            units = self.widths[i + 1]
            blocks += [(self.widths[i] + 1, units), (features + 1, units * selective)]
        return [*blocks, (4, features * self.missing)]

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(8 * bands(units) * pitch(inputs) for inputs, units in self.blocks)]

    @property
    def size(self) -> int:
        return self.starts[-1]

    def parts(self, weights: Tensor) -> Parts:
        views = [
            weights.as_strided(
                (inputs, units), (1, pitch(inputs)), weights.storage_offset() + start
            )
            for (inputs, units), start in zip(self.blocks, self.starts, strict=False)
        ]
        present = [view if view.numel() else None for view in views]
        return Parts(views[:-1:2], present[1::2], present[-1])
