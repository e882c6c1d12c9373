"""Tucker's sweeps as a method for the driver."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from warpfit.data.operands.protocols import TtmOperand
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.driver import Method, Status, Step
from warpfit.solvers.mixed_precision import checking_type
from warpfit.solvers.tucker.sweeps import Sweeper, SweepResult, sweeps

_QUIET_INTERVAL = 6  # sweeps between waits for the device, where there is no stopping test


@dataclass
class LossHistory(Status):
    """Losses are squared errors over the squared norm."""

    falls: list[float] = field(default_factory=list)  # of the loss, in each sweep
    loss: float = 1  # the latest, which may be blurred
    measured: float | None = None  # the same, if it was taken from the cells


class Tucker(Method[LossHistory]):
    """It leaves the model in `sweeper`. `filled` is the operand with a guess in missing cells."""

    title = "Tucker sweeps"

    def __init__(
        self,
        operand: TtmOperand,
        filled: TtmOperand,
        sweeper: Sweeper,
        max_iter: int,
        tol: float,
        has_callback: bool,
    ) -> None:
        self._operand, self._filled, self._sweeper = operand, filled, sweeper
        self.max_iter, self._tol, self._loss_matters = max_iter, tol, tol > 0 or has_callback
        self.check_interval = 1 if self._loss_matters or operand.missing else _QUIET_INTERVAL

    def start(self, numbers: range) -> None:
        self._set_wave(LossHistory())

    def take_up(self, rough: LossHistory) -> None:
        """Go on from a fit of a rough copy. The sweeper must have been made from its model."""
        self._set_wave(LossHistory(rough.falls, rough.loss))

    def _set_wave(self, history: LossHistory) -> None:
        self._history, self.statuses, self.n_iter = history, [history], len(history.falls)

    def stepper(self, graphs: Graphs) -> Step:
        return partial(self._step, sweeps(self._operand, self._filled, self._sweeper, graphs))

    def _step(self, run: Iterator[SweepResult], count: int) -> None:
        operand, history, tol = self._operand, self._history, self._tol
        results = [*islice(run, count)]
        whole, residual = operand.squared_norm or 1, results[-1].residual
        shares = [operand.shards.group.agreed(result.shares).tolist() for result in results]
        history.falls += [sum(after - before for before, after in updates) for updates in shares]
        loss = max(operand.squared_norm / whole - shares[-1][-1][1], 0)
        # That difference of norms is too blurred once the loss is small.
        if operand.missing or (self._loss_matters and loss < max(100 * operand.noise, 1e-9)):
            if residual is None:
                core = self._sweeper.core.to(checking_type(operand))
                residual = operand.tucker_residual(core, self._sweeper.factors)
            loss = float(residual) / whole
            if (measured := history.measured) is not None:
                history.falls[-1] = measured - loss
            stalled = measured is not None and measured <= loss * (1 + tol) ** 2
            history.converged = tol > 0 and (stalled or loss <= (4 * operand.noise) ** 2)
            history.measured = loss
        else:
            history.converged = tol > 0 and loss + history.falls[-1] <= loss * (1 + tol) ** 2
            history.measured = None
        history.loss = loss

    def finish(self, models: list[int]) -> list[LossHistory]:
        self._sweeper.factors = self._operand.shards.joined(self._sweeper.factors)
        return [self._history]

    def rel_error(self, results: Sequence[LossHistory]) -> float:
        return math.sqrt(self._history.loss)

    def state(self, results: Sequence[LossHistory]) -> dict[str, Any]:
        factors = self._operand.shards.joined(self._sweeper.factors)
        return {"course": vars(self._history), "core": self._sweeper.core, "factors": factors}

    def resume(self, saved: dict[str, Any]) -> list[LossHistory]:
        """The sweeper must have been made from the saved core and factors."""
        saved["course"].pop("interrupted", None)  # of older releases
        self._set_wave(LossHistory(**saved["course"]))
        return []
