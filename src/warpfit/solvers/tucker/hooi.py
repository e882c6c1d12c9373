"""Higher-order orthogonal iteration, with subspace iteration in place of its SVDs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from warpfit.data.operand import Operand
from warpfit.ops.multilinear import Matrices, converted
from warpfit.ops.orthonormalise import orthonormalise

_STEPS = 2  # of subspace iteration in an update; the next sweep goes on from there


def wide_unfolding(chain: Tensor, mode: int) -> Tensor:
    rows = chain.movedim(mode, 0).to(torch.float64, memory_format=torch.contiguous_format)
    return rows.reshape(len(rows), -1)


def folded(rows: Tensor, chain: Tensor, mode: int) -> Tensor:
    """The inverse of `wide_unfolding`, for any number of rows."""
    return rows.view(len(rows), *chain.shape[:mode], *chain.shape[mode + 1 :]).movedim(0, mode)


class Hooi:
    """Orthonormal factors, and the core that they project the data onto."""

    core: Tensor

    def __init__(self, factors: Matrices, squared_norm: float) -> None:
        self.factors = [*factors]
        self._modes = [mode for mode, factor in enumerate(factors) if factor is not None]
        self._scale = 1 / (squared_norm or 1)

    def sweeps(self, operand: Operand, count: int) -> Iterator[Tensor]:
        """Yield, for each sweep, the fall of the squared error and the model's share of the norm."""
        matrices = converted(self.factors, operand.dtype)
        chains = operand.ttm_chains(matrices, self._modes * count)
        for _ in range(count):
            norms = []
            for mode in self._modes:
                y, basis = wide_unfolding(chain := next(chains), mode), self.factors[mode]
                assert basis is not None
                norms.append(torch.linalg.vector_norm(projected := basis @ y))
                for _ in range(_STEPS):
                    image = torch.addmm(basis, projected, y.T, beta=0, alpha=self._scale)
                    projected = (basis := orthonormalise(image)) @ y
                norms.append(torch.linalg.vector_norm(projected))
                self.factors[mode], matrices[mode] = basis, basis.to(operand.dtype)
            self.core = folded(projected, chain, mode)
            before, after = torch.stack(norms).square_().view(-1, 2).T
            yield torch.stack([(after - before).sum(), after[-1]])
