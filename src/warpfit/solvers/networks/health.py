"""Refuse a network that cannot fit, and say so when one diverges."""

import math
import warnings
from collections.abc import Sequence
from itertools import pairwise

from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from warpfit.runtime.memory import require

_COPIES = 6  # of the weights: they, the moments, the best so far and a gradient


def require_room(widths: Sequence[int], batch: int, like: Tensor) -> None:
    cells = _COPIES * sum(a * b for a, b in pairwise(widths)) + 4 * batch * sum(widths)
    require(cells * like.itemsize, like.device, "Use narrower layers or a smaller batch_size")


def require_finite(loss: float, epoch: int, remedy: str) -> float:
    if not math.isfinite(loss):
        raise ValueError(f"training diverged in epoch {epoch}: the loss is {loss}. {remedy}")
    return loss


def warn_of_rise(before: float, after: float, remedy: str) -> None:
    message = f"training diverged: the loss rose from {before:.3g} to {after:.3g}. {remedy}"
    warnings.warn(message, ConvergenceWarning, stacklevel=2)


def warn_if_diverged(before: float, after: float, curve: Sequence[float], remedy: str) -> None:
    """`before` and `after` are losses on the same samples.

    A network that has blown up may also settle, with dead units, at about its first loss.
    """
    require_finite(after, len(curve), remedy)
    settled = after > before / 2 and max(curve) > 10 * max(before, curve[-1])
    if after > 2 * before or settled:
        warn_of_rise(before, max(after, *curve), remedy)
