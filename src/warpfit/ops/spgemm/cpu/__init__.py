"""The sparse product on a CPU."""

from warpfit.ops.spgemm.cpu.blocks import add_blocks
from warpfit.ops.spgemm.cpu.gradients import derivative
from warpfit.ops.spgemm.cpu.plain import NumericPass, Rows, multiply
from warpfit.ops.spgemm.cpu.selecting import select

__all__ = ["NumericPass", "add_blocks", "derivative", "multiply", "select"]

Repeater, _Rows = NumericPass, Rows  # the names that released pickles of SpGEMMPlan hold
