"""Sweeps of a small fit on a CPU, each in a compiled call."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.work import is_small, sweep_work
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.masked import MaskedOperand
from warpfit.solvers.tucker import hooi, nonnegative


def applies(operand: DenseOperand, sweeper: hooi.Hooi | nonnegative.Nonnegative) -> bool:
    cells, rank = math.prod(operand.shape), max(len(f) for f in sweeper.factors if f is not None)
    small = is_small(sweep_work(operand.shape, None, rank), incomplete=bool(operand.missing))
    return operand.device.type == "cpu" and small and operand.budget.make_room(33 * cells)


def sweeps(
    operand: DenseOperand, sweeper: hooi.Hooi | nonnegative.Nonnegative
) -> Iterator[tuple[Tensor, float | None]]:
    """The parts of each `SweepResult`. The sweeper's model changes in place."""
    from warpfit.ops.small_fits import tucker

    def own(values: Tensor) -> Tensor:
        return values.to(torch.float64, memory_format=torch.contiguous_format, copy=True)

    sweeper.core = own(sweeper.core)
    sweeper.factors = [factor if factor is None else own(factor) for factor in sweeper.factors]
    factors = tuple(np.empty((0, 0)) if f is None else f.numpy() for f in sweeper.factors)
    core, ranks = sweeper.core.numpy().reshape(-1), np.array(sweeper.core.shape)
    model = factors, tuple(factor @ factor.T for factor in factors), core, ranks
    cells = own(operand.ttm_chain([None] * len(factors))).numpy().reshape(-1)
    shape, whole, residual = np.array(operand.shape), operand.squared_norm or 1.0, None
    observed = (
        operand.observed_cells().numpy().flatten() if isinstance(operand, MaskedOperand) else None
    )
    if observed is not None:
        tucker.refill(cells, observed, factors, core, ranks)
    while True:
        if isinstance(sweeper, hooi.Hooi):
            gain, share = tucker.hooi(cells, shape, factors, core, hooi.STEPS, whole**-0.5)
        else:
            bounded = np.array([mode in sweeper.bounded for mode in range(len(factors))])
            rule = (bounded, nonnegative.RELAXATION, sweeper.damping)
            gain, share = (part / whole for part in tucker.nonnegative(cells, shape, model, *rule))
        if observed is not None:
            residual = tucker.refill(cells, observed, factors, core, ranks)
        yield torch.from_numpy(np.array([[share - gain, share]])), residual
