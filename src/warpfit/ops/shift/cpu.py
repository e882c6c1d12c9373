from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.threads import CELL_COST, in_pieces


@compiled()
def _extremes(x: Any, first: int, stop: int) -> Any:
    found = np.empty((2, x.shape[1]), x.dtype)
    least, most = found[0], found[1]
    for k in range(len(least)):
        least[k] = most[k] = x[0, k]
    for i in range(first, stop):
        for k in range(len(least)):
            cell = x[i, k]
            least[k] = cell if cell < least[k] else least[k]
            most[k] = cell if cell > most[k] else most[k]
    return found


def extremes(x: Tensor) -> Tensor:
    cells, parts = x.numpy(), []
    in_pieces(lambda *span: parts.append(_extremes(cells, *span)), len(x), CELL_COST * x.shape[1])
    if len(parts) > 1:
        parts = [_extremes(np.concatenate(parts), 0, 2 * len(parts))]
    return torch.from_numpy(parts[0])


@compiled()
def _shift(x: Any, origin: Any, scale: float, out: Any, first: int, stop: int) -> None:
    factor = out.dtype.type(scale)
    for i in range(first, stop):
        for k in range(len(origin)):
            out[i, k] = (x[i, k] - origin[k]) * factor
        for k in range(len(origin), out.shape[1]):
            out[i, k] = 0


def shift(x: Tensor, origin: Tensor, scale: float, out: Tensor) -> None:
    arguments = x.numpy(), origin.numpy(), scale, out.numpy()
    in_pieces(lambda *span: _shift(*arguments, *span), len(x), CELL_COST * x.shape[1])
