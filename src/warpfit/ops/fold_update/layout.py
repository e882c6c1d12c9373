"""Held-out cells in blocks, and the models that are fitted around them."""

from typing import NamedTuple

from torch import Tensor


class Blocks(NamedTuple):
    """Each slice has a class. A cell's *diagonal* is the sum of its slices' classes, modulo their
    number, and a model sees only some diagonals. So slices of one class share a normal matrix.
    """

    orders: list[Tensor]  # for each mode, its slices sorted by class
    starts: Tensor  # (modes, classes + 1): where each class begins in that order
    seen: Tensor  # (models, classes), float64: 1 for a diagonal that the model sees, or 0
    ranks: Tensor  # (models,): the components after these are zero
    grams: Tensor  # (modes, models, classes, rank, rank), float64: of each class's rows


def shared_memory(rank: int) -> int:
    """The bytes of the kernel's three matrices."""
    return 3 * 8 * rank**2
