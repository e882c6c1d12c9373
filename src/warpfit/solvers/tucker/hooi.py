"""Higher-order orthogonal iteration, with subspace iteration in place of its SVDs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from warpfit.data.operand import Operand
from warpfit.ops.multilinear import Matrices, converted, fold
from warpfit.ops.subspace_steps import subspace_steps

_STEPS = 2  # of subspace iteration in an update; the next sweep goes on from there


class Hooi:
    """Orthonormal factors, and the core that they project the data onto."""

    core: Tensor

    def __init__(self, factors: Matrices, squared_norm: float) -> None:
        self.factors = [*factors]
        self._scale = (squared_norm or 1) ** -0.5

    def sweeps(self, operand: Operand, count: int) -> Iterator[Tensor]:
        """Yield, for each sweep, the share of the squared norm that is fitted.

        It is `(updates, 2)`: before and after each, on the same products, so that their difference
        has no rounding noise of the data's type.
        """
        bases = {mode: factor for mode, factor in enumerate(self.factors) if factor is not None}
        matrices = converted(self.factors, operand.dtype)
        chains = operand.ttm_chains(matrices, [*bases] * count)
        for _ in range(count):
            shares = []
            for mode, basis in bases.items():
                chain = next(chains)
                found = subspace_steps(chain.movedim(mode, -1), basis, _STEPS, self._scale)
                self.factors[mode] = bases[mode] = found.basis
                matrices[mode] = found.narrow
                shares.append(found.squares)
            self.core = fold(found.projected, chain.shape, mode)
            yield torch.stack(shares)
