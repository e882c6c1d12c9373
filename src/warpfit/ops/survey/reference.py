import torch
from torch import Tensor

_SLAB_ELEMENTS = 1 << 19


def survey(x: Tensor, mask: Tensor | None) -> Tensor:
    """A row for each part of `x`: its peak, its squared norm, and whether it has NaN."""
    rows = []
    for first in range(0, len(x), _SLAB_ELEMENTS):
        part = slice(first, first + _SLAB_ELEMENTS)
        cells = (x[part] if mask is None else x[part].where(mask[part], 0)).double()
        if has_nan := (square := cells.dot(cells)).isnan():
            cells = cells.where(cells == cells, 0)
            square = cells.dot(cells)
        least, most = cells.aminmax()
        rows.append([max(-float(least), float(most)), float(square), float(has_nan)])
    return torch.tensor(rows, dtype=torch.float64, device="cpu")
