import torch
from torch import Tensor

_SLAB_ELEMENTS = 1 << 18


def tensor_stats(x: Tensor, mask: Tensor | None) -> Tensor:
    """A row for each part of `x`: the fields of `TensorStats`."""
    rows = []
    for first in range(0, len(x), _SLAB_ELEMENTS):
        part = slice(first, first + _SLAB_ELEMENTS)
        wide = (cells := x[part] if mask is None else x[part][mask[part]]).double()
        if has_nan := (square := wide.dot(wide)).isnan():
            wide = (cells := cells[cells == cells]).double()
            square = wide.dot(wide)
        least, most = map(float, cells.aminmax()) if len(cells) else (torch.inf, 0)
        rows.append([max(-least, most), float(square), float(has_nan), least])
    return torch.tensor(rows, dtype=torch.float64, device="cpu")
