"""An endless run of sweeps. After the first few it goes into a graph, or a compiled loop."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.masked import MaskedOperand
from warpfit.data.operands.protocols import TtmOperand
from warpfit.ops.orthonormalise.config import MOST_ROWS
from warpfit.ops.row_step.config import LARGEST_RANK, is_long
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.mixed_precision import checking_type
from warpfit.solvers.tucker import compiled
from warpfit.solvers.tucker.hooi import Hooi
from warpfit.solvers.tucker.nonnegative import Nonnegative

Sweeper = Hooi | Nonnegative

_RUN = 60  # sweeps that share their passes over the data
_SHORT_FIT = 4  # sweeps that HOOI often needs for complete data, too few to repay setting up
# Above so many cells, sharing passes saves more than a graph does; and with many more launches.
_MOST_CELLS_REPLAYED, _MOST_CELLS_IF_BUSY = 1 << 27, 1 << 30


class SweepResult(NamedTuple):
    shares: Tensor  # as `Hooi.sweeps` yields them
    residual: Tensor | float | None  # the squared error of the observed cells, if it came for free


def bytes_needed(operand: TtmOperand, ranks: Sequence[int | None]) -> int:
    """An upper estimate."""
    sizes = [rank or size for rank, size in zip(ranks, operand.shape, strict=True)]
    core = math.prod(sizes)
    pairs = [(rank, size) for rank, size in zip(ranks, operand.shape, strict=True) if rank]
    chain = max(core // rank * size for rank, size in pairs)
    small = 8 * (8 * core + 8 * sum(rank * size for rank, size in pairs))
    return operand.chain_workspace(ranks) + (16 + operand.dtype.itemsize) * chain + small


def _plain(operand: TtmOperand, filled: TtmOperand, sweeper: Sweeper) -> Iterator[SweepResult]:
    while operand.missing is None:
        yield from (SweepResult(shares, None) for shares in sweeper.sweeps(operand, _RUN))
    while True:
        (shares,) = sweeper.sweeps(filled, 1)
        model = sweeper.core.to(checking_type(operand)), sweeper.factors
        if isinstance(operand, MaskedOperand):
            filled, residual = operand.refilled(*model)
            yield SweepResult(shares, residual)
        else:
            yield SweepResult(shares, None)
            filled = operand.missing.filled(*model)


def _replayed(
    operand: DenseOperand, sweeper: Sweeper, graphs: Graphs, workspace: int
) -> Iterator[SweepResult]:
    """The model stays in the tensors that it has now, and so do the filled cells."""
    core = sweeper.core.clone(memory_format=torch.contiguous_format)
    factors = [factor if factor is None else factor.clone() for factor in sweeper.factors]
    masked = operand if isinstance(operand, MaskedOperand) else None
    dtype = checking_type(operand)
    filled = operand if masked is None else masked.filled(core.to(dtype), factors)
    shares, residual = core.new_empty(len(factors), 2), core.new_empty(())

    def step() -> None:
        sweeper.core, sweeper.factors = core, [*factors]
        (found,) = sweeper.sweeps(filled, 1)
        shares.zero_()[-len(found) :] = found
        for kept, new in zip([core, *factors], [sweeper.core, *sweeper.factors], strict=True):
            if kept is not None and new is not None:
                kept.copy_(new)
        sweeper.core, sweeper.factors = core, [*factors]
        if masked is not None:
            residual.copy_(masked.refilled(core.to(dtype), factors)[1])

    replay = graphs.replay(step, operand.device, capture=True, workspace=workspace)
    while True:
        replay()
        yield SweepResult(shares.clone(), None if masked is None else residual)


def _has_kernels(size: int, rank: int | None) -> bool:
    """For a non-negative fit's solves. A graph cannot record PyTorch's."""
    return rank is None or (rank <= LARGEST_RANK and not is_long((1, size, rank)))


def sweeps(
    operand: TtmOperand, filled: TtmOperand, sweeper: Sweeper, graphs: Graphs
) -> Iterator[SweepResult]:
    """`filled` is the operand, with something in any missing cells."""
    ranks = [factor if factor is None else len(factor) for factor in sweeper.factors]
    plain, cells = _plain(operand, filled, sweeper), math.prod(operand.shape)
    is_short = isinstance(sweeper, Hooi) and operand.missing is None
    is_busy = isinstance(sweeper, Nonnegative) or max(filter(None, ranks)) > MOST_ROWS
    yield from islice(plain, _SHORT_FIT if is_short else 1)
    if not isinstance(operand, DenseOperand):
        yield from plain
    elif compiled.applies(operand, sweeper):
        yield from (SweepResult(*result) for result in compiled.sweeps(operand, sweeper))
    elif (
        operand.capturable
        and (isinstance(sweeper, Hooi) or all(map(_has_kernels, operand.shape, ranks)))
        and (operand.missing or cells <= (_MOST_CELLS_IF_BUSY if is_busy else _MOST_CELLS_REPLAYED))
    ):
        del plain
        yield from _replayed(operand, sweeper, graphs, bytes_needed(operand, ranks))
    else:
        yield from plain
