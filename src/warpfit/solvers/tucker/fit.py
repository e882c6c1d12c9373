"""The host's side of a Tucker fit: filling missing cells, and when to stop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from warpfit.data.operand import Operand
from warpfit.solvers.tucker.hooi import Hooi
from warpfit.solvers.tucker.nonnegative import Nonnegative

Sweeper = Hooi | Nonnegative

_RUN = 60  # sweeps that share their passes over the data
_QUIET_INTERVAL = 6  # sweeps between waits for the device, where there is no stopping test


@dataclass
class Course:
    """Losses are squared errors over the squared norm."""

    falls: list[float] = field(default_factory=list)  # of the loss, in each sweep
    loss: float = 1  # the latest, which may be blurred
    measured: float | None = None  # the same, if it was taken from the cells
    converged: bool = False
    interrupted: bool = False


def bytes_needed(operand: Operand, ranks: Sequence[int | None]) -> int:
    """An upper estimate."""
    sizes = [rank or size for rank, size in zip(ranks, operand.shape, strict=True)]
    core = math.prod(sizes)
    pairs = [(rank, size) for rank, size in zip(ranks, operand.shape, strict=True) if rank]
    chain = max(core // rank * size for rank, size in pairs)
    small = 8 * (8 * core + 8 * sum(rank * size for rank, size in pairs))
    return operand.chain_workspace(ranks) + (16 + operand.dtype.itemsize) * chain + small


def _sweeps(operand: Operand, first: Operand, sweeper: Sweeper) -> Iterator[Tensor]:
    """`first` is the operand, with something in any missing cells."""
    while operand.missing is None:
        yield from sweeper.sweeps(operand, _RUN)
    while True:
        yield from sweeper.sweeps(first, 1)
        first = operand.missing.filled(sweeper.core, sweeper.factors)


def fit(
    operand: Operand,
    first: Operand,
    sweeper: Sweeper,
    course: Course,
    max_iter: int,
    tol: float,
    observe: Callable[[], bool],
    watched: bool,
) -> None:
    """Go on with `course`. `observe` may stop the fit. If `watched`, each loss must be right."""
    whole, shards = operand.squared_norm or 1, operand.shards
    complete, tested = operand.missing is None, tol > 0 or watched
    sweeps = _sweeps(operand, first, sweeper)
    while len(course.falls) < max_iter and not (course.converged or course.interrupted):
        count = min(_QUIET_INTERVAL if complete and not tested else 1, max_iter - len(course.falls))
        reports = [shards.group.agreed(report).tolist() for report in [*islice(sweeps, count)]]
        course.falls += [sum(after - before for before, after in report) for report in reports]
        loss = max(operand.squared_norm / whole - reports[-1][-1][1], 0)
        # That difference of norms is too blurred once the loss is small.
        if not complete or (tested and loss < max(100 * operand.noise, 1e-9)):
            loss = operand.tucker_residual(sweeper.core, sweeper.factors) / whole
            if (measured := course.measured) is not None:
                course.falls[-1] = measured - loss
            stalled = measured is not None and measured <= loss * (1 + tol) ** 2
            course.converged = tol > 0 and (stalled or loss <= (4 * operand.noise) ** 2)
            course.measured = loss
        else:
            course.converged = tol > 0 and loss + course.falls[-1] <= loss * (1 + tol) ** 2
            course.measured = None
        course.loss = loss
        course.interrupted = observe()
    sweeper.factors = shards.joined(sweeper.factors)
