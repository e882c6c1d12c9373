"""The inputs of a trial."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor


class Draw:
    """Seeded values in `dtype`. The reference gets the very same ones, in float64."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, for_reference: bool) -> None:
        self.device, self.for_reference, self._rounded = device, for_reference, dtype
        self.dtype = torch.promote_types(dtype, torch.float64) if for_reference else dtype
        self.generator = np.random.default_rng(0)

    def placed(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        if values.dtype.kind in "fc":
            tensor = tensor.to(self._rounded).to(self.dtype)
        return tensor.to(self.device)

    def normal(self, *shape: int) -> Tensor:
        real, imaginary = self.generator.standard_normal((2, *shape))
        return self.placed(real + 1j * imaginary if self.dtype.is_complex else real)

    def positive(self, *shape: int) -> Tensor:
        return self.placed(self.generator.uniform(0.1, 1, shape))

    def units(self, *shape: int) -> Tensor:
        """Rows of length 1."""
        values = self.generator.standard_normal(shape)
        return self.placed(values / np.linalg.norm(values, axis=-1, keepdims=True))

    def integers(self, stop: int, *shape: int) -> Tensor:
        return self.placed(self.generator.integers(stop, size=shape))

    def normal_matrices(self, *shape: int) -> Tensor:
        """Well-conditioned and in float64. The last size is that of both their sides."""
        basis = self.units(*shape, 4 * shape[-1]).double()
        return basis @ basis.mT


Trial = Callable[[Draw], Sequence[Tensor]]
