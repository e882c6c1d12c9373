"""Which cells each fold holds out. See `Blocks`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.held_out import training_bytes, training_set
from warpfit.data.operands.pattern import Pattern
from warpfit.data.operands.protocols import Held, MttkrpOperand
from warpfit.data.operands.sketch import SketchOperand
from warpfit.ops.fold_update.layout import Blocks
from warpfit.ops.tiling import ceil_div
from warpfit.solvers.als import sketching
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.tucker import sweeps as tucker

_LEAST_CLASSES = 6  # with fewer, the held-out blocks are so large that components hide in them
_LOWER = "Lower the ranks"


def classes_for(folds: int) -> int:
    return folds * ceil_div(_LEAST_CLASSES, folds)


class Folds:
    """Single cells are held out, or whole `fibres` along the shortest mode."""

    def __init__(self, whole: Held, count: int, rng: np.random.Generator, *, fibres: bool) -> None:
        self.whole, self.classes = whole, classes_for(count)
        shape, width = whole.shape, self.classes // count
        self._fold_of = np.arange(self.classes) // width
        self._classes = [rng.permutation(size) * self.classes // size for size in shape]
        if fibres:
            self._classes[shape.index(min(shape))][:] = 0
        self.budget = whole.budget.after(training_bytes(whole, count), "Use fewer folds")
        placed = [torch.from_numpy(own).to(whole.device, torch.uint8) for own in self._classes]
        self._patterns = [Pattern(placed, self.classes, width, fold) for fold in range(count)]
        self.training = [training_set(whole, pattern) for pattern in self._patterns]
        for each in self.training:
            each.budget = self.budget

    def data(self, fold: int) -> Held:
        """A fold of −1 has all the cells."""
        return self.whole if fold < 0 else self.training[fold]

    def sketches(
        self, ranks: list[int], n_init: int, settings: Settings
    ) -> dict[int, MttkrpOperand]:
        """By fold, where they pay for so many starts of each of the rising `ranks`.

        A fold's is made from its own cells alone. Each class of slices then needs directions of its
        own, and with those it keeps what the whole's does. All folds have one, or none has.
        """
        if not sketching.applies(self.whole, settings):
            return {}
        whole = self._sketched([-1], ranks, n_init, None)
        repeats = [len(np.unique(own)) for own in self._classes]
        return whole and whole | self._sketched(range(len(self.training)), ranks, n_init, repeats)

    def _sketched(
        self, folds: Sequence[int], ranks: list[int], n_init: int, repeats: list[int] | None
    ) -> dict[int, MttkrpOperand]:
        widths = sketching.widths_for(self.whole.shape, ranks[-1], repeats)
        if not sketching.pays(self.whole, widths, ranks[-1], sum(ranks) * n_init):
            return {}
        kept = len(folds) * SketchOperand.bytes_for(self.whole, widths)
        if not self.budget.make_room(needed := kept + tucker.bytes_needed(self.whole, widths)):
            return {}
        found: dict[int, MttkrpOperand] = {}
        with self.budget.setting_aside(needed, _LOWER):
            for fold in folds:
                how = (ranks, None) if fold < 0 else ([], self._patterns[fold])
                if (sketch := sketching.sketch_of(self.data(fold), widths, *how)) is None:
                    return {}
                found[fold] = sketch
        self.budget = self.budget.after(kept, _LOWER)
        return found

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
