"""scikit-learn's stopping rules, for models side by side."""

import numpy as np
import torch

from warpfit.runtime.device import is_gpu
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.steps import Descending, Steps

CHECK_INTERVAL = 10
# scikit-learn sums the projected gradient during a pass, which makes its first sum smaller than
# ours. With this factor, one `tol` takes the loss about as low as there, or lower.
_STRICTER = 0.3


class Stopping:
    """Descent ends when its projected gradient is `tol` of the first. The other rules end when
    the error falls between two checks by less than `tol` of the first error.

    The `measures (2, models)` are each model's first gradient norm or error, and its latest.
    """

    def __init__(self, problem: Problem) -> None:
        self._tol, self._descends = problem.settings.tol, problem.settings.solver == "cd"
        self._problem = problem
        self.taken_up_at = 0  # the iterations that another problem has made
        self._last_check = torch.cuda.Event() if is_gpu(problem.operand.device) else None

    def errors_before(self, steps: Steps) -> np.ndarray:
        if self._descends or not self._tol:
            return np.zeros((2, len(steps.values[0])))
        return np.stack([self._problem.errors(steps.values)] * 2)

    def after_first(self, steps: Descending, measures: np.ndarray) -> None:
        if self._descends and self._tol:
            measures[0] = _STRICTER * steps.gradient_norms()[0]

    def descended(self, steps: Descending, measures: np.ndarray) -> np.ndarray:
        if not self._tol:
            if self._last_check is not None:  # far ahead of the GPU, the host would miss Ctrl-C
                self._last_check.synchronize()
                self._last_check.record()
            return np.zeros(measures.shape[1], bool)
        gradient, products = steps.gradient_norms()
        floor = self._problem.roundings * self._problem.operand.noise * products
        return gradient <= np.maximum(self._tol * measures[0], floor)

    def met(self, steps: Steps, measures: np.ndarray, done: int) -> np.ndarray:
        if self._descends or not self._tol:
            return self.descended(steps, measures) & steps.has_iterated
        first, last = measures
        before, last[:] = last.copy(), self._problem.errors(steps.values)
        interval = min((done - 1) % CHECK_INTERVAL + 1, done - self.taken_up_at)  # it may be short
        return abs(before - last) <= self._tol * first * interval / CHECK_INTERVAL
