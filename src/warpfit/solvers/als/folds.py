"""Which cells each fold holds out. See `Blocks`."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.masked import MaskedOperand
from warpfit.ops.fold_update.layout import Blocks
from warpfit.ops.tiling import ceil_div

_LEAST_CLASSES = 6  # with fewer, the held-out blocks are so large that components hide in them


class Folds:
    """Single cells are held out, or whole `fibres` along the shortest mode."""

    def __init__(
        self, whole: DenseOperand, count: int, rng: np.random.Generator, *, fibres: bool
    ) -> None:
        shape, device = whole.shape, whole.device
        classes = count * ceil_div(_LEAST_CLASSES, count)
        self._fold_of = np.arange(classes) * count // classes
        self._classes = [rng.permutation(size) * classes // size for size in shape]
        if fibres:
            self._classes[shape.index(min(shape))][:] = 0
        self.budget = whole.budget.after((count + 2) * int(np.prod(shape)), "Use fewer folds")
        places = (torch.from_numpy(c).to(device, torch.uint8) for c in np.ix_(*self._classes))
        diagonal = reduce(lambda total, part: (total + part).remainder_(classes), places)
        fold = diagonal.floor_divide_(classes // count)
        self.whole = whole
        self.training = [MaskedOperand.within(whole, fold != number) for number in range(count)]

    @property
    def classes(self) -> int:
        return len(self._fold_of)

    def blocks(self, folds: list[int], ranks: list[int], factors: list[Tensor]) -> Blocks:
        def placed(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(self.whole.device)

        orders = [placed(np.argsort(classes, kind="stable")) for classes in self._classes]
        sizes = np.array([np.bincount(c, minlength=self.classes) for c in self._classes])
        grams = [
            torch.stack([rows @ rows.mT for rows in factor[..., order].double().split(cuts, 2)], 1)
            for factor, order, cuts in zip(factors, orders, sizes.tolist(), strict=True)
        ]
        return Blocks(
            orders,
            starts=placed(np.pad(sizes.cumsum(1), [(0, 0), (1, 0)])),
            seen=placed(self._fold_of != np.array(folds)[:, None]).double(),
            ranks=placed(np.array(ranks)),
            grams=torch.stack(grams),
        )
