"""Raise or warn when the loss shows that training has diverged."""

import math
from collections.abc import Sequence

from warpfit.solvers.driver import warn_of_doubtful_fit


def require_finite(loss: float, epoch: int, remedy: str) -> float:
    if not math.isfinite(loss):
        raise ValueError(f"training diverged in epoch {epoch}: the loss is {loss}. {remedy}")
    return loss


def warn_of_rise(before: float, after: float, remedy: str) -> None:
    message = f"training diverged: the loss rose from {before:.3g} to {after:.3g}. {remedy}"
    warn_of_doubtful_fit(message)


def warn_if_diverged(before: float, after: float, curve: Sequence[float], remedy: str) -> None:
    """`before` and `after` are losses on the same samples.

    A network that has blown up may also settle, with dead units, at about its first loss.
    """
    require_finite(after, len(curve), remedy)
    settled = after > before / 2 and max(curve) > 10 * max(before, curve[-1])
    if after > 2 * before or settled:
        warn_of_rise(before, max(after, *curve), remedy)
