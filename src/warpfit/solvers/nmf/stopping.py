"""scikit-learn's stopping rules, for models side by side."""

import numpy as np
import torch

from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import Steps

CHECK_EVERY = 10
# scikit-learn sums slopes during a pass, which makes its first sum smaller than ours. With this
# factor, one `tol` takes the loss about as low as there, or lower.
_STRICTER = 0.3


class Stopping:
    """Descent ends when its free slopes are `tol` of the first. The other rules end when the error
    falls between two checks by less than `tol` of the first error."""

    def __init__(self, problem: Problem, steps: Steps) -> None:
        self._tol, self._descends = problem.settings.tol, problem.settings.solver == "cd"
        self._problem = problem
        self._last_check = torch.cuda.Event() if steps.values[0].is_cuda else None
        unknown = self._descends or not self._tol
        self._first = self._last = (
            np.zeros(len(steps.values[0])) if unknown else problem.errors(steps.values)
        )

    def after_first(self, steps: Steps) -> None:
        if self._descends and self._tol:
            self._first = _STRICTER * steps.slopes()[0]

    def met(self, steps: Steps, done: int) -> np.ndarray:
        if not self._tol:
            if self._last_check is not None:  # far ahead of the card, the host would miss Ctrl-C
                self._last_check.synchronize()
                self._last_check.record()
            return np.zeros(len(self._first), bool)
        if self._descends:
            slopes, floor = steps.slopes()
            return (slopes <= np.maximum(self._tol * self._first, floor)) & steps.has_iterated
        before, self._last = self._last, self._problem.errors(steps.values)
        interval = (done - 1) % CHECK_EVERY + 1  # the last may be short
        return abs(before - self._last) <= self._tol * self._first * interval / CHECK_EVERY

    def keep(self, models: np.ndarray) -> None:
        self._first, self._last = self._first[models], self._last[models]
