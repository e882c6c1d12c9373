from typing import Any

import numpy as np

from warpfit.runtime.cpu.jit import compiled

_NO_PULL = 1e-20


@compiled("contract", "reassoc")
def online_map(units: Any, places: Any, x: Any, schedule: Any) -> None:
    for i, sample in enumerate(x):
        best, least = 0, np.inf
        for unit in range(len(units)):
            square = units.dtype.type(0)
            for k in range(len(sample)):
                square += (sample[k] - units[unit, k]) ** 2
            if square < least:
                best, least = unit, square
        for unit in range(len(units)):
            down, across = places[unit, 0] - places[best, 0], places[unit, 1] - places[best, 1]
            pull = schedule[i, 0] * np.exp(-schedule[i, 1] * (down * down + across * across))
            if pull > _NO_PULL:
                for k in range(len(sample)):
                    units[unit, k] += pull * (sample[k] - units[unit, k])
