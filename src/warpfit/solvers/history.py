from collections.abc import Sequence

import numpy as np


def error_history(
    loss: float, falls: Sequence[float], penalties: Sequence[float] | float = 0
) -> np.ndarray:
    """The relative error after each sweep. Summed back from the last `loss`, nothing cancels."""
    later_falls = np.cumsum([0, *falls[:0:-1]])[::-1]
    return np.sqrt(np.maximum(loss + later_falls - np.asarray(penalties), 0))
