"""The host's side of a Tucker fit: when to stop."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from warpfit.data.operands.protocols import Operand
from warpfit.solvers.tucker.sweeps import Report, Sweeper, sweeps

_QUIET_INTERVAL = 6  # sweeps between waits for the device, where there is no stopping test


@dataclass
class Course:
    """Losses are squared errors over the squared norm."""

    falls: list[float] = field(default_factory=list)  # of the loss, in each sweep
    loss: float = 1  # the latest, which may be blurred
    measured: float | None = None  # the same, if it was taken from the cells
    converged: bool = False
    interrupted: bool = False


def _advance(
    operand: Operand,
    sweeper: Sweeper,
    course: Course,
    reports: list[Report],
    tol: float,
    tested: bool,
) -> None:
    whole, residual = operand.squared_norm or 1, reports[-1].residual
    shares = [operand.shards.group.agreed(report.shares).tolist() for report in reports]
    course.falls += [sum(after - before for before, after in updates) for updates in shares]
    loss = max(operand.squared_norm / whole - shares[-1][-1][1], 0)
    # That difference of norms is too blurred once the loss is small.
    if operand.missing or (tested and loss < max(100 * operand.noise, 1e-9)):
        if residual is None:
            residual = operand.tucker_residual(sweeper.core, sweeper.factors)
        loss = float(residual) / whole
        if (measured := course.measured) is not None:
            course.falls[-1] = measured - loss
        stalled = measured is not None and measured <= loss * (1 + tol) ** 2
        course.converged = tol > 0 and (stalled or loss <= (4 * operand.noise) ** 2)
        course.measured = loss
    else:
        course.converged = tol > 0 and loss + course.falls[-1] <= loss * (1 + tol) ** 2
        course.measured = None
    course.loss = loss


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
    tested = tol > 0 or watched
    interval = 1 if tested or operand.missing else _QUIET_INTERVAL
    with closing(sweeps(operand, first, sweeper)) as run:
        while len(course.falls) < max_iter and not (course.converged or course.interrupted):
            reports = [*islice(run, min(interval, max_iter - len(course.falls)))]
            _advance(operand, sweeper, course, reports, tol, tested)
            course.interrupted = observe()
    sweeper.factors = operand.shards.joined(sweeper.factors)
