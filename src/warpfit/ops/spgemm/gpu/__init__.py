"""The sparse product on a GPU."""

from warpfit.ops.spgemm.gpu.plain import NumericPass, lies_in_few_rows, multiply
from warpfit.ops.spgemm.gpu.selecting import select

__all__ = ["NumericPass", "lies_in_few_rows", "multiply", "select"]

Repeater = NumericPass  # the name that released pickles of SpGEMMPlan hold
