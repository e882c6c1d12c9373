"""Higher-order orthogonal iteration, with subspace iteration in place of its SVDs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from warpfit.data.inputs.shards import Shards
from warpfit.data.operands.protocols import TtmOperand
from warpfit.ops.multilinear import Matrices, converted, fold
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.ops.subspace_steps import reference, subspace_steps

STEPS = 2  # of subspace iteration in an update; the next sweep goes on from there


def _orthonormalise_across(shards: Shards, rows: Tensor) -> Tensor:
    """Each process has some columns of `rows`. Only the triangles of their QR factors cross."""
    count, size = rows.shape
    own = orthonormalise(rows) if size > count else torch.eye(size).to(rows)
    triangles = Shards(shards.group, 0, [min(size, count) for size in shards.sizes])
    return triangles.own(orthonormalise(triangles.whole(rows @ own.T, 0)), 0) @ own


class Hooi:
    """Orthonormal factors, and the core that they project the data onto."""

    core: Tensor

    def __init__(self, factors: Matrices, squared_norm: float) -> None:
        self.factors = [*factors]
        self._scale = (squared_norm or 1) ** -0.5

    def sweeps(self, operand: TtmOperand, count: int) -> Iterator[Tensor]:
        """Yield, for each sweep, the share of the squared norm that is fitted.

        It is `(updates, 2)`: before and after each, on the same products, so that their difference
        has no rounding noise of the data's type. Of a sharded mode's factor, only this process's
        slices are then left.
        """
        shards = operand.shards
        self.factors = shards.owned(self.factors)
        across = partial(
            reference.subspace_steps,
            total=shards.all_reduce,
            orthonormalise=partial(_orthonormalise_across, shards),
        )
        bases = {mode: factor for mode, factor in enumerate(self.factors) if factor is not None}
        matrices = converted(self.factors, operand.dtype)
        chains = operand.local.ttm_chains(matrices, [*bases] * count)
        for _ in range(count):
            shares = []
            for mode, basis in bases.items():
                chain = next(chains)
                step = across if mode == shards.mode else subspace_steps
                found = step(chain.movedim(mode, -1), basis, STEPS, self._scale)
                self.factors[mode] = bases[mode] = found.basis
                matrices[mode] = found.narrow
                shares.append(found.squares)
            self.core = fold(found.projected, chain.shape, mode)
            yield torch.stack(shares)
