"""One model's progress: its loss, when it stops, and how far it extrapolates.

The loss is (‖x − model‖² + penalty) / ‖x‖². Each update reports its *gain*, the fall of the
loss, to full relative accuracy, so most checks need no pass over the data.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from warpfit.solvers.driver import Status
from warpfit.solvers.history import error_history

FIRST_RELAXATION = 1.5
STRICTER = 10  # than `tol`, where a fit could otherwise end sooner than one with no sketch
_MOST_RELAXATION = 1.95
_MOST_DAMPING = 1e-2


@dataclass
class Trace(Status):
    loss: float
    measured_loss: float  # the last loss that was taken from the cells, and after which sweep
    measured_after: int = 0
    relaxation: float = FIRST_RELAXATION
    number: int = 0  # for a caller that must know which model has ended
    gains: list[float] = field(default_factory=list)  # one entry a sweep
    penalties: list[float] = field(default_factory=list)
    settled: bool = False  # it has converged on a sketch, and is yet to be tested on the data

    @property
    def rel_error(self) -> float:
        return math.sqrt(max(self.loss - self.penalties[-1], 0))

    @property
    def is_stale(self) -> bool:
        return self.measured_after < len(self.gains)

    def followed_by(self, other: "Trace", *, is_kept: bool) -> "Trace":
        """Both fits' sweeps in turn. This loss stands until a kept model has a lower one."""
        losses = other.loss + np.cumsum([0, *other.gains[:0:-1]])[::-1]
        losses = losses if is_kept else np.full_like(losses, self.loss)
        gains = -np.diff(np.minimum(losses, self.loss), prepend=self.loss)
        penalties = np.where(losses < self.loss, other.penalties, self.penalties[-1])
        best = (other if is_kept else self).copy()
        best.gains, best.penalties = (
            self.gains + gains.tolist(),
            self.penalties + penalties.tolist(),
        )
        return best

    def off_sketch(self, sweeps: int, tol: float) -> "Trace":
        """To go on with on the true data. It is settled if its last `sweeps` meet `tol`.

        What lies outside the sketch hardly couples the modes. So a settled model gains nearly all
        of it in one plain sweep, where a relaxed one would overshoot. The next sweep is its test.
        """
        trace = replace(self.copy(), converged=False, ended=False, measured_after=0)
        settled = self.converged or self._is_stalled(sum(self.gains[-sweeps:]), sweeps, tol)
        return replace(trace, settled=True, relaxation=1) if settled else trace

    def copy(self) -> "Trace":
        return replace(self, gains=self.gains.copy(), penalties=self.penalties.copy())

    def advance(self, gains: list[float], penalties: list[float]) -> None:
        self.gains += gains
        self.penalties += penalties
        self.loss = max(self.loss - sum(gains), 0)

    def _is_stalled(self, gain: float, sweeps: int, tol: float) -> bool:
        return self.loss + gain <= self.loss * (1 + tol * sweeps) ** 2

    def _test(self, sweeps: int, tol: float) -> tuple[int, float]:
        return (1, tol / STRICTER) if self.settled else (sweeps, tol)

    def is_uncertain(self, sweeps: int, tol: float, noise: float) -> bool:
        """Whether rounding blurs the loss, or the last gains, which it makes too large."""
        sweeps, tol = self._test(sweeps, tol)
        gain = sum(self.gains[-sweeps:])
        blurred_gain = gain < 1e6 * noise**2 and not self._is_stalled(gain, sweeps, tol)
        return blurred_gain or self.loss < 100 * noise * math.sqrt(self.measured_loss)

    def check(self, sweeps: int, tol: float, noise: float, measured: float | None) -> None:
        """Test the last `sweeps` for convergence, with the loss from the cells if there is one."""
        (sweeps, tol), self.settled = self._test(sweeps, tol), False
        gain = sum(self.gains[-sweeps:])
        at_floor = False
        if measured is not None:
            if self.measured_after == len(self.gains) - sweeps:
                gain = min(gain, self.measured_loss - measured)
            at_floor = measured <= (2 * noise) ** 2
            self.anchor(measured)
        self.converged = tol > 0 and (self._is_stalled(gain, sweeps, tol) or at_floor)

    def anchor(self, measured: float) -> None:
        self.loss = self.measured_loss = measured
        self.measured_after = len(self.gains)

    def adapt(self, noise: float) -> None:
        """Move the relaxation ω towards the best for the rate seen, by Young's theory of SOR.

        Any ω between 0 and 2 lowers the loss. Steps shrink no faster than ω − 1 a sweep, so
        a rate near that means that ω is too large, and a slower one tells how much to raise it.
        """
        earlier, later = sum(self.gains[-4:-2]), sum(self.gains[-2:])
        omega = self.relaxation
        rate = min(later / earlier, 1) ** 0.25 if min(earlier, later) > 100 * noise**2 else 0
        if rate <= omega - 1 + 0.02:
            self.relaxation = 1 + 0.9 * (omega - 1)
        else:
            plain_rate = min((rate + omega - 1) ** 2 / (rate * omega**2), 1)
            best = 2 / (1 + math.sqrt(1 - plain_rate))
            self.relaxation = min(best, (omega + 2) / 2, _MOST_RELAXATION)

    def damping(self, noise: float, least: float) -> float:
        """Enough that a singular solve cannot blow rounding errors up.

        Those of the products add up to noise² / damping to the loss, which must stay well under
        the loss itself. Those of the inverse grow with the rank, and set the `least`.
        """
        if not self.gains:  # the first sweeps may take the loss anywhere
            return math.sqrt(noise)
        return max(min(30 * noise**2 / max(self.loss, noise**2), _MOST_DAMPING), least)

    def history(self) -> np.ndarray:
        return error_history(self.loss, self.gains, self.penalties)
