"""The operands of the distance kernels."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from warpfit.runtime.precision import Precision

Kind = Literal["squared", "rbf", "ukf", "poly", "sigmoid"]
OF_DISTANCE = ("squared", "rbf", "ukf")


@dataclass(frozen=True)
class Points:
    """Rows prepared once for many products. Get them from `prepare`."""

    values: Tensor  # contiguous, with rows of a multiple of 16 bytes
    norms: Tensor  # squared
    precision: Precision
    # For float32 on a GPU: a row is its unit times the sum of its float16 parts.
    parts: Tensor | None = None  # (rows, 1 or 2, depth)
    units: Tensor | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Points":
        if self.parts is None or self.units is None:
            return Points(self.values[rows], self.norms[rows], self.precision)
        halves = self.parts[rows], self.units[rows]
        return Points(self.values[rows], self.norms[rows], self.precision, *halves)


@dataclass(frozen=True)
class Function:
    """Of x and y, with d their distance.

    squared: d²    rbf: exp(−γ d²)             ukf: (1 + γ d²)^−degree
                   poly: (γ x·y + c)^degree    sigmoid: tanh(γ x·y + c)
    """

    kind: Kind
    gamma: Tensor | None = None  # one for each y
    constants: Tensor | None = None  # c and the degree

    def __getitem__(self, columns: slice | Tensor) -> "Function":
        return (
            self if self.gamma is None else Function(self.kind, self.gamma[columns], self.constants)
        )


SQUARED = Function("squared")
# To a kernel, a squared distance under this many roundings of ‖x‖² is zero, as from x to itself.
NOISE = 16
