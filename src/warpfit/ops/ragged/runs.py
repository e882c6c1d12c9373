from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.tiling import ceil_div

_ENOUGH_PIECES, _LEAST_PIECE = 2048, 256


class Runs:
    """Rows that lie end to end in runs of the given `sizes`, none of them empty."""

    def __init__(self, sizes: np.ndarray, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.starts = np.concatenate([[0], np.cumsum(sizes)])

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def pieces(self) -> tuple[Tensor, Tensor]:
        """Long runs are cut, so that they fill a GPU.

        It gives each piece's run, first row and stop; and where each run's pieces begin.
        """
        longest = max(int(self.starts[-1]) // _ENOUGH_PIECES, _LEAST_PIECE)
        counts = ceil_div(self.sizes, longest)  # type: ignore[arg-type]
        firsts, runs = np.concatenate([[0], np.cumsum(counts)]), np.arange(len(self)).repeat(counts)
        starts = self.starts[runs] + longest * (np.arange(len(runs)) - firsts[runs])
        table = np.stack([runs, starts, np.append(starts[1:], self.starts[-1])], 1)
        return torch.from_numpy(table).to(self.device), torch.from_numpy(firsts).to(self.device)
