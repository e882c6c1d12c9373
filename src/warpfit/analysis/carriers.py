"""How many samples carry a component. Every start finds an odd sample, so stability cannot tell."""

import numpy as np

from warpfit.decomposition.mode import over_peaks
from warpfit.runtime.warning import warn

_FEW, _FEW_IN = 5, 100  # so many, if they are also at most one in so many


def carriers_of(usages: np.ndarray) -> np.ndarray:
    """For each column, the fewest samples that make up half of its sum of squares."""
    squares = over_peaks(usages) ** 2
    running = np.sort(squares, 0)[::-1].cumsum(0)
    return (running < running[-1] / 2).sum(0) + (running[-1] > 0)


def rest_on_few(carriers: np.ndarray, samples: int) -> np.ndarray:
    """Which components describe a few samples, and no group."""
    return (carriers > 0) & (carriers <= min(_FEW, samples // _FEW_IN))


def warn_of_few(
    carriers: np.ndarray, samples: int, component: str, sample: str, remedy: str = ""
) -> None:
    if (few := rest_on_few(carriers, samples)).any():
        most, numbers = int(carriers[few].max()), np.flatnonzero(few).tolist()
        subject = f"one {sample} carries" if most == 1 else f"{most} or fewer {sample}s carry"
        which = f"each of the {component}s" if numbers[1:] else component
        remedy = remedy or f"Look at those {sample}s before you trust them, or lower n_components"
        warn(
            f"{subject} {which} {', '.join(map(str, numbers))}. "
            f"Noise gives such {component}s too, and just as stable. {remedy}"
        )
