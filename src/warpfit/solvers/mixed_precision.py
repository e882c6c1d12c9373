"""Sparing float64 on GPUs that are slow in it, such as the RTX cards.

There a float64 fit runs on a *rough* copy of the data in float32 until it converges, and then goes
on in float64 until it converges again. A float32 fit checks its error in float32.
"""

import math
from collections.abc import Callable

import torch

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make.values import exponent_for
from warpfit.data.operands.protocols import Operand
from warpfit.runtime.device import has_slow_float64

FINISHING_STEPS = 2  # in float64, before the first test there
_LEAST_CELLS = 1 << 17  # a smaller fit waits for its launches, not for arithmetic
_LEAST_SPREAD = 1e-4  # of the values, over the largest: float32 must tell them apart
_LEAST_TOL = 1e-10  # even with tol=0, float32 must give way once it gains no more
LEAST_ERROR = 1e-5  # what is left below this, float32 blurs with its own rounding


def rough_copy(
    operand: Operand, workspace: Callable[[], int], max_iter: int
) -> DenseOperand | None:
    """None unless it pays, and fits beside the `workspace` of one model in each type."""
    cells, (least, peak) = math.prod(operand.shape), operand.extremes
    if not (
        isinstance(operand, DenseOperand)
        and operand.dtype == torch.float64
        and has_slow_float64(operand.device)
        and cells >= _LEAST_CELLS
        and max_iter > FINISHING_STEPS
        and not exponent_for(peak, torch.float32)
        and peak - least > _LEAST_SPREAD * peak
        and operand.budget.make_room(4 * cells + 2 * (needed := workspace()))
    ):
        return None
    rough = operand.in_float32()
    rough.original, rough.exponent, rough.extremes = operand, operand.exponent, operand.extremes
    rough.budget = operand.budget.after(4 * cells + needed, "Use dtype='float32'")
    return rough


def rough_limits(max_iter: int, tol: float) -> tuple[int, float]:
    """The `max_iter` and `tol` on the rough copy."""
    return max_iter - FINISHING_STEPS, max(tol, _LEAST_TOL)


def checking_type(operand: Operand) -> torch.dtype:
    """The type in which to rebuild a model for an error that only steers the fit."""
    narrow = operand.dtype == torch.float32 and operand.nnz is None
    return torch.float32 if narrow and has_slow_float64(operand.device) else torch.float64
