"""Notice that a table model's estimator was given the table itself, and not its encoding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from warpfit.data.inputs.spelling import tidy
from warpfit.runtime.warning import warn

_ROWS = 1000
# Encoded rows may be unusual too, so the raw table must explain an array far better.
_LEAST_MISFIT, _MARGIN = 0.25, 10


def _misfit(values: np.ndarray) -> float:
    """How far the columns are from a mean of 0 and a standard deviation of 1."""
    known = np.ma.masked_invalid(values)
    return float(np.ma.filled((known.mean(0) ** 2 + (known.std(0) - 1) ** 2).mean(), 0))


@dataclass(eq=False)
class RawTableCheck:
    """Knows a DataFrame by its columns' names, and an array by the means and scales of training."""

    names: list[str]
    means: np.ndarray  # of the numeric columns, which come first
    scales: np.ndarray

    def _has_names(self, x: Any) -> bool:
        given = {tidy(name).casefold() for name in getattr(x, "columns", ()) if type(name) is str}
        return not given.isdisjoint(str(name).casefold() for name in self.names)

    def _is_unscaled(self, samples: Any) -> bool:
        if not isinstance(samples, np.ndarray) or not 0 < len(self.means) <= samples.shape[1]:
            return False
        values = samples[:: len(samples) // _ROWS + 1, : len(self.means)].astype(float)
        as_raw = _misfit((values - self.means) / self.scales)
        return _misfit(values) > max(_MARGIN * as_raw, _LEAST_MISFIT)

    def __call__(self, x: Any, samples: Any) -> None:
        if self._has_names(x) or self._is_unscaled(samples):
            warn(
                "X looks like the raw table, but this estimator was fitted to scaled and encoded "
                "columns, so its answers would be wrong. Give the table to TableModel.predict or "
                "TableModel.predict_proba: model.predict_proba(table), without .estimator"
            )
