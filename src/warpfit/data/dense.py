"""A complete dense tensor, held on one device."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from warpfit.data.arrays import Array, float_type, memory_order, needs_copy, to_tensor, transposed
from warpfit.data.operand import times_power_of_two
from warpfit.ops import mttkrp
from warpfit.ops.gram import gram
from warpfit.ops.residual import residual
from warpfit.ops.tiling import around
from warpfit.ops.ttm import ttm
from warpfit.runtime.device import card_for
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision, rounding_noise
from warpfit.runtime.slabs import slabs


class DenseOperand:
    """An `Operand`. It keeps the modes in their memory order, so a transpose needs no copy."""

    def __init__(
        self,
        array: Array,
        dtype: torch.dtype,
        device: torch.device,
        precision: Precision,
        budget: int | None = None,
    ) -> None:
        self.shape = tuple(array.shape)
        self.dtype = dtype
        self.device = device
        self._precision = precision
        self._modes = memory_order(array)  # the mode that each stored axis is
        stored = transposed(array.detach() if isinstance(array, Tensor) else array, self._modes)
        size = math.prod(self.shape) * dtype.itemsize
        self.allocated = size * needs_copy(stored, dtype, device)
        remedy = "Use less data, another device or dtype='float32'"
        require(self.allocated, device, remedy, budget)
        self._x = to_tensor(stored, dtype, device)
        self._peak = self._largest_magnitude()
        narrowed = (float_type(array), dtype) == (torch.float64, torch.float32)
        if narrowed and self._peak < 1e-31 and array.any():  # where float32 loses digits
            raise ValueError("the values of x are too small for float32. Scale x, or use float64")

        # Sums of squares must stay in range. Scaling by a power of two is exact.
        self.exponent = 0
        safe = torch.finfo(dtype).max ** 0.3
        if self._peak > safe or 0 < self._peak < 1 / safe:
            self._peak, self.exponent = math.frexp(self._peak)
            if not self.allocated:
                require(size, device, "Scale x so that its values are nearer to 1", budget)
                self._x, self.allocated = self._x.clone(), size
            times_power_of_two(self._x, -self.exponent)

        self.capturable = card_for(self._x) is not None
        self.noise = rounding_noise(precision if self.capturable else "highest", dtype)
        nothing = [self._x.new_empty(0, size) for size in self.shape]
        self.squared_norm = self.squared_residual(nothing[0][:, 0].double(), nothing)

    def _largest_magnitude(self) -> float:
        least, most = torch.stack(torch.aminmax(self._x)).tolist()
        if math.isfinite(least) and math.isfinite(most):
            return max(-least, most)
        piece = next(p for p in slabs(self._x.shape, 1 << 22) if not self._x[p].isfinite().all())
        first = int(self._x[piece].isfinite().flatten().byte().argmin())
        inside = np.unravel_index(first, self._x[piece].shape)
        cell = tuple(int(i + (part.start or 0)) for i, part in zip(inside, piece, strict=True))
        place = [cell[self._modes.index(mode)] for mode in range(len(cell))]
        if self._x[cell].isnan():
            raise ValueError(f"x has NaN at {place}, but must be complete. Fill or drop such cells")
        name = str(self.dtype).removeprefix("torch.")
        raise ValueError(
            f"x has infinity, or a value too large for {name}, at {place}. Replace or rescale it"
        )

    def _axes(self, modes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self._modes.index, modes))

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        columns = [factors[mode].flatten(0, 1) for mode in self._modes]
        axes = self._axes(schedule)
        for product in mttkrp.mttkrps(self._x, columns, axes, self._precision, self._peak):
            yield product.contiguous().view(*factors[0].shape[:2], -1)

    def workspace(self, columns: int, schedule: Sequence[int]) -> int:
        elements = mttkrp.config.workspace(self._x.shape, columns, self._axes(schedule))
        return elements * self.dtype.itemsize

    def ttm_chain(self, matrices: Sequence[Tensor | None]) -> Tensor:
        steps = [
            (axis, m) for axis, mode in enumerate(self._modes) if (m := matrices[mode]) is not None
        ]
        result, peak = self._x, self._peak
        # The matrix that shrinks the tensor most goes first.
        for axis, matrix in sorted(steps, key=lambda step: step[1].shape[0] / step[1].shape[1]):
            shape = result.shape
            view = result.view(around(shape, axis, axis + 1))
            product = ttm(view, matrix, self._precision, peak=peak)
            result = product.view(*shape[:axis], len(matrix), *shape[axis + 1 :])
            peak *= math.sqrt(shape[axis])  # by Cauchy-Schwarz
        return result.permute(self._axes(range(result.ndim)))

    def gram(self, mode: int, basis: Tensor | None = None) -> Tensor:
        axis = self._modes.index(mode)
        view = self._x.view(around(self._x.shape, axis, axis + 1))
        projected = view if basis is None else ttm(view, basis, self._precision, peak=self._peak)
        return gram(view, projected, self._precision).T.double()

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        return float(residual(self._x, weights, [factors[mode] for mode in self._modes]))
