"""The operands of the distance kernels."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from warpfit.runtime.precision import Precision

Kind = Literal["squared", "rbf", "ukf", "poly", "sigmoid"]
OF_DISTANCE = ("squared", "rbf", "ukf")


@dataclass(frozen=True)
class Points:
    """Rows prepared once for many products. Get them from `prepare`."""

    values: Any  # a contiguous tensor with rows of a multiple of 16 bytes, or float64 `SparseRows`
    norms: Tensor  # squared
    precision: Precision
    # For dense rows on a GPU: a row is near its unit times its high part, in float16. In float32,
    # the low part has the rest, unless the precision is "fast".
    high: Tensor | None = None
    low: Tensor | None = None
    units: Tensor | None = None

    def __len__(self) -> int:
        return self.norms.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "Points":
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self
        parts = (part if part is None else part[rows] for part in (self.high, self.low, self.units))
        return Points(self.values[rows], self.norms[rows], self.precision, *parts)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.values, Tensor)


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
LOOP_KINDS = ("squared", "rbf", "poly")  # that a CPU's compiled loops compute
# To a kernel, a squared distance under this many roundings of ‖x‖² is zero, as from x to itself.
NOISE = 16
