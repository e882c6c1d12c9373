"""A Multiple Back-Propagation network as one flat vector, and the records of its training."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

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


class Patterns(NamedTuple):
    inputs: Tensor  # NaN where missing
    targets: Tensor


class Parts(NamedTuple):
    """Views of the weights. A matrix is (inputs + 1, units), with the biases in its last row."""

    main: list[Tensor]
    space: list[Tensor | None]  # for each layer, from the network's inputs
    selectors: Tensor | None  # (4, inputs): weights and biases for the main network, then the space


def fours(count: int) -> int:
    return -(-count // 4)


@dataclass(frozen=True)
class Shape:
    """Each matrix is padded with zeros to multiples of four both ways."""

    widths: tuple[int, ...]  # inputs, hidden layers, outputs
    selective: tuple[bool, ...]  # for each layer; never the last
    missing: bool  # whether the inputs are selective
    linear: bool  # whether the outputs are

    @cached_property
    def blocks(self) -> list[tuple[int, int]]:
        """Each layer's main and space matrices, then the selectors. What is absent has no rows."""
        inputs, blocks = self.widths[0], []
        for i, selective in enumerate(self.selective):
            units = self.widths[i + 1]
            blocks += [(self.widths[i] + 1, units), ((inputs + 1) * selective, units)]
        return [*blocks, (4 * self.missing, inputs)]

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(16 * fours(rows) * fours(columns) for rows, columns in self.blocks)]

    @property
    def size(self) -> int:
        return self.starts[-1]

    def parts(self, weights: Tensor) -> Parts:
        """Leading axes are kept."""
        views = [
            weights[..., start:stop].unflatten(-1, (-1, 4 * fours(columns)))[..., :rows, :columns]
            for (rows, columns), start, stop in zip(
                self.blocks, self.starts, self.starts[1:], strict=False
            )
        ]
        present = [view if view.shape[-2] else None for view in views]
        return Parts(views[:-1:2], present[1::2], present[-1])
