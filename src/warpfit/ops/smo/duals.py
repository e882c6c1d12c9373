from typing import NamedTuple

from torch import Tensor


class Duals(NamedTuple):
    """Problems side by side: maximise y·β − βᵀKβ / 2, with Σβ = 0 and low ≤ β ≤ high.

    All is contiguous, with a row for each problem. A short row is padded with low = high = 0.
    """

    members: Tensor  # each variable's sample
    beta: Tensor  # a multiplier times its label. This and the next three are float64
    gradient: Tensor  # y − Kβ
    low: Tensor
    high: Tensor
    steps: Tensor  # one count for each problem


class SetMatrices(NamedTuple):
    """Problem p has the matrix `cells[rows[p]][:, columns[p]]`. With none, they are stacked."""

    cells: Tensor
    rows: Tensor | None = None
    columns: Tensor | None = None


LARGEST_SET = 1024  # variables that one block of a GPU holds
# A working set is left once its gap has shrunk by this much, or after so many steps a variable.
SHRINKAGE = 0.1
STEPS_EACH = 16
# Stands for a curvature that is not positive, as between equal points or with a sigmoid kernel.
FLAT = 1e-12
